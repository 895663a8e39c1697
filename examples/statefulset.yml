# Three workers of one pipeline. First:
#   kubectl create secret generic rekap --from-literal=token="$(openssl rand -hex 24)"
#   kubectl create configmap rekap --from-file=pipeline.sql=examples/shop.sql
apiVersion: v1
kind: Service
metadata:
  name: rekap
spec:
  # Each worker gets a name of its own, also while it restores.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: rekap }
  ports: [{ name: http, port: 7420 }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: rekap
spec:
  serviceName: rekap
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: rekap }
  template:
    metadata:
      labels: { app: rekap }
    spec:
      terminationGracePeriodSeconds: 60
      # Kubernetes would otherwise put variables that begin with REKAP_ into the environment.
      enableServiceLinks: false
      securityContext: { fsGroup: 999 }
      containers:
        - name: rekap
          image: rekap # built from the Dockerfile
          args: [run, /etc/rekap/pipeline.sql]
          env:
            - { name: REKAP_INSTANCE_ID, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            - { name: REKAP_ADVERTISE, value: "$(REKAP_INSTANCE_ID).rekap" }
            - { name: REKAP_LISTEN, value: "0.0.0.0:7420" }
            - { name: REKAP_BROKERS, value: "kafka:9092" }
            - { name: REKAP_MEMORY, value: 2GiB }
            - { name: REKAP_TOKEN, valueFrom: { secretKeyRef: { name: rekap, key: token } } }
          ports: [{ name: http, containerPort: 7420 }]
          livenessProbe: { httpGet: { path: /healthz, port: http } }
          readinessProbe: { httpGet: { path: /readyz, port: http } }
          resources:
            requests: { cpu: 500m, memory: 2304Mi }
            limits: { memory: 2304Mi }
          volumeMounts:
            - { name: data, mountPath: /var/lib/rekap }
            - { name: pipeline, mountPath: /etc/rekap }
      volumes:
        - { name: pipeline, configMap: { name: rekap } }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 100Gi } }
