# Kafka, Rekap on the demo's pipeline, Prometheus and Grafana. Ports open on loopback only.
#   REKAP_TOKEN=$(openssl rand -hex 24) docker compose --file grafana/compose.yml up
name: rekap

x-rekap: &rekap
  build: ..
  environment:
    REKAP_BROKERS: kafka:9092

secrets:
  token: { environment: REKAP_TOKEN }

services:
  kafka:
    image: apache/kafka:4.1.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    healthcheck:
      test: /opt/kafka/bin/kafka-broker-api-versions.sh --bootstrap-server kafka:9092
      interval: 5s
      retries: 30

  # Copies the demo's generated sales into Kafka, unless the topic is there.
  sales:
    <<: *rekap
    entrypoint: [sh, -c]
    command:
      - >-
        rekap consume sales --until-end 2>/dev/null | grep -q . ||
        { rekap demo --data-dir /tmp/demo >/dev/null &&
        rekap consume sales --until-end --data-dir /tmp/demo --brokers '' | rekap produce sales --partitions 4; }
    depends_on:
      kafka: { condition: service_healthy }

  rekap:
    <<: *rekap
    command: [run, /etc/rekap/shop.sql, --listen, "0.0.0.0:7420", --pg-listen, "0.0.0.0:5432", --token-file, /run/secrets/token]
    ports: ["127.0.0.1:7420:7420"]
    secrets: [token]
    volumes: ["../examples:/etc/rekap:ro"]
    depends_on:
      sales: { condition: service_completed_successfully }

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    secrets: [token]
    volumes: ["./prometheus:/etc/prometheus:ro"]

  grafana:
    image: grafana/grafana:11.6.0
    ports: ["127.0.0.1:3000:3000"]
    secrets: [token]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
    volumes:
      - ./provisioning:/etc/grafana/provisioning:ro
      - ./dashboards:/etc/grafana/dashboards:ro
