//! Does to a Kafka topic what other clients and time do to it.

use std::time::Duration;

use futures::executor::block_on;
use rdkafka::admin::{AdminClient, AdminOptions, NewPartitions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use rekap::log::{KafkaLog, Log};

use super::eventually;
use super::site::Site;

const TIMEOUT: Duration = Duration::from_secs(30);

pub struct Topic {
    name: String,
    config: ClientConfig,
    admin: AdminClient<DefaultClientContext>,
    log: KafkaLog,
}

impl Topic {
    pub fn create(site: &Site, partitions: i32, settings: &[(&str, &str)]) -> Topic {
        let brokers = site.brokers.as_ref().unwrap();
        let config = ClientConfig::new().set("bootstrap.servers", brokers).clone();
        let topic = Topic {
            name: site.topic.clone(),
            admin: config.create().unwrap(),
            config,
            log: KafkaLog::new(brokers, Vec::new()).unwrap(),
        };
        topic.make(partitions, settings);
        topic
    }

    fn make(&self, partitions: i32, settings: &[(&str, &str)]) {
        let new =
            NewTopic { config: settings.to_vec(), ..NewTopic::new(&self.name, partitions, TopicReplication::Fixed(1)) };
        block_on(self.admin.create_topics([&new], &AdminOptions::new())).unwrap().remove(0).unwrap();
        self.await_partitions(Some(partitions as usize));
    }

    fn await_partitions(&self, count: Option<usize>) {
        eventually("the topic changes", || {
            self.log.describe(&self.name).unwrap().map(|topic| topic.partitions.len()) == count
        });
    }

    pub fn producer(&self, settings: &[(&str, &str)]) -> BaseProducer {
        let mut config = self.config.clone();
        config.extend(settings.iter().map(|(key, value)| (key.to_string(), value.to_string())));
        config.set("enable.idempotence", "true").create().unwrap()
    }

    /// Each record is a key and a value, and `None` is a tombstone.
    pub fn send<'a>(
        &self,
        producer: &BaseProducer,
        partition: i32,
        records: impl IntoIterator<Item = (&'a str, Option<&'a str>)>,
    ) {
        for (key, payload) in records {
            producer
                .send(BaseRecord { payload, ..BaseRecord::<str, str>::to(&self.name).key(key).partition(partition) })
                .unwrap();
        }
        producer.flush(TIMEOUT).unwrap();
    }

    pub fn transact(&self, values: &[String], commit: bool) {
        let producer = self.producer(&[("transactional.id", &self.name)]);
        producer.init_transactions(TIMEOUT).unwrap();
        producer.begin_transaction().unwrap();
        self.send(&producer, 0, values.iter().map(|value| ("k", Some(value.as_str()))));
        if commit { producer.commit_transaction(TIMEOUT) } else { producer.abort_transaction(TIMEOUT) }.unwrap();
    }

    /// Deletes each partition's records below its offset, as retention would.
    pub fn expire(&self, offsets: &[i64]) {
        let mut cuts = TopicPartitionList::new();
        (0..).zip(offsets).for_each(|(partition, &offset)| {
            cuts.add_partition_offset(&self.name, partition, Offset::Offset(offset)).unwrap()
        });
        block_on(self.admin.delete_records(&cuts, &AdminOptions::new())).unwrap();
    }

    pub fn grow(&self, partitions: usize) {
        block_on(self.admin.create_partitions([&NewPartitions::new(&self.name, partitions)], &AdminOptions::new()))
            .unwrap()
            .remove(0)
            .unwrap();
        self.await_partitions(Some(partitions));
    }

    pub fn recreate(&self, partitions: i32) {
        block_on(self.admin.delete_topics(&[&self.name], &AdminOptions::new())).unwrap().remove(0).unwrap();
        self.await_partitions(None);
        self.make(partitions, &[]);
    }
}
