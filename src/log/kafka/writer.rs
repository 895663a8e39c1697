//! Appending to a Kafka topic.

use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};

use super::{KafkaLog, Listener, settings_error};
use crate::log::Writer;

const POLL_WAIT: Duration = Duration::from_millis(2);

pub struct KafkaWriter {
    producer: BaseProducer<Receipts>,
    topic: String,
    failure: String,
}

#[derive(Default)]
struct Receipts {
    listener: Listener,
    first_failure: Mutex<Option<KafkaError>>,
}

impl ClientContext for Receipts {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.listener.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.listener.error(error, reason);
    }
}

impl ProducerContext for Receipts {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult, (): ()) {
        if let Err((error, _)) = result {
            self.first_failure.lock().get_or_insert_with(|| error.clone());
        }
    }
}

impl KafkaWriter {
    pub fn new(log: &KafkaLog, topic: &str) -> Result<KafkaWriter> {
        let defaults = [
            ("compression.type", "lz4"),
            ("delivery.report.only.error", "true"),
            ("enable.idempotence", "true"),
            ("message.timeout.ms", "30000"),
            ("queue.buffering.max.kbytes", "65536"),
        ];
        let config = log.config(&defaults.map(|(key, value)| (key, value.to_owned())));
        let producer = config.create_with_context(Receipts::default()).map_err(settings_error)?;
        let failure = format!("cannot append to topic {topic} in Kafka at {}", log.brokers);
        Ok(KafkaWriter { producer, topic: topic.to_owned(), failure })
    }

    fn collect_receipts(&self) -> Result<()> {
        self.producer.poll(POLL_WAIT);
        self.producer.context().first_failure.lock().take().map_or(Ok(()), Err).with_context(|| self.failure.clone())
    }
}

impl Writer for KafkaWriter {
    fn append(&mut self, partition: i32, key: Option<&[u8]>, value: Option<&[u8]>) -> Result<()> {
        loop {
            let record = BaseRecord { key, payload: value, ..BaseRecord::to(&self.topic).partition(partition) };
            match self.producer.send(record) {
                Err((KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull), _)) => self.collect_receipts()?,
                sent => return sent.map_err(|(error, _)| error).with_context(|| self.failure.clone()),
            }
        }
    }

    fn flush(&mut self) -> Result<()> {
        // The library's own `flush` waits in steps of 100 ms.
        while self.producer.in_flight_count() > 0 {
            self.collect_receipts()?;
        }
        self.collect_receipts()
    }
}
