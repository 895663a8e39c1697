//! A pipeline's internal topics.

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::{Cluster, Fatal};
use crate::log::{Log, Place, Topic};

const MAX_REPLICAS: i32 = 3;
/// The least that a producer's largest batch needs.
const MESSAGE_BYTES: i64 = 1_000_000;
/// Kafka does not compact the segment that it is writing, and a restore reads all of that.
const CHANGELOG_SETTINGS: [(&str, &str); 3] =
    [("cleanup.policy", "compact"), ("segment.bytes", "33554432"), ("segment.ms", "3600000")];
const CATALOG_SETTINGS: [(&str, &str); 3] =
    [("cleanup.policy", "delete"), ("retention.bytes", "-1"), ("retention.ms", "-1")];

/// It holds the pipeline's name, which is also the consumer group's.
pub struct Names(pub String);

impl Names {
    pub fn catalog(&self) -> String {
        format!("{}-rekap-catalog", self.0)
    }

    pub fn changelog(&self, source: &str) -> String {
        format!("{}-rekap-changelog-{source}", self.0)
    }

    pub fn changelog_place(&self, (source, partition): &Place) -> Place {
        (self.changelog(source), *partition)
    }

    pub fn source_place(&self, (changelog, partition): &Place) -> Option<Place> {
        Some((changelog.strip_prefix(&self.changelog(""))?.to_owned(), *partition))
    }

    pub fn transactional_id(&self, instance: &str) -> String {
        format!("{}-rekap-{instance}", self.0)
    }
}

impl Cluster {
    pub(super) fn create_catalog(&self) -> Result<Topic> {
        self.create(&self.names.catalog(), 1, &CATALOG_SETTINGS)
    }

    pub(super) fn create_changelog(&self, source: &str) -> Result<Topic> {
        let mut stored = 1;
        for build in self.store.catalog().builds_on(source) {
            stored = self.store.cursor().partitions(build)?.last().map_or(stored, |last| stored.max(last + 1));
        }
        let partitions = self.kafka.describe(source)?.map_or(stored, |topic| stored.max(topic.partitions.len() as i32));
        self.check_group_is_free(source, partitions)?;
        let changelog = self.create(&self.names.changelog(source), partitions, &CHANGELOG_SETTINGS)?;
        if changelog.partitions.len() < partitions as usize {
            self.kafka.grow_topic(&self.names.changelog(source), partitions)?;
        }
        Ok(changelog)
    }

    /// One that `is_lasting` never forgets a record.
    pub fn create_for_stream(&self, topic: &str, partitions: i32, is_lasting: bool) -> Result<Topic> {
        self.create(topic, partitions, if is_lasting { &CATALOG_SETTINGS } else { &[] })
    }

    /// Unless it exists, as it may where only an administrator creates topics.
    fn create(&self, topic: &str, partitions: i32, settings: &[(&str, &str)]) -> Result<Topic> {
        if let Some(existing) = self.kafka.describe(topic)? {
            return Ok(existing);
        }
        let replicas = self.kafka.brokers_and_replicas(topic)?.0.min(MAX_REPLICAS);
        let in_sync = (replicas - 1).max(1).to_string();
        let durable = [
            ("max.message.bytes", "1048588"),
            ("min.insync.replicas", &in_sync),
            ("unclean.leader.election.enable", "false"),
        ];
        self.kafka.create_topic(topic, partitions, Some(replicas), &[settings, &durable].concat())?;
        self.kafka.existing(topic)
    }

    /// Refuses settings under which Kafka would delete history.
    pub(super) fn check_topics(&self) -> Result<()> {
        let changelogs = self.sources().into_iter().map(|source| self.names.changelog(&source));
        let changelogs = changelogs.map(|topic| (topic, &CHANGELOG_SETTINGS[..1]));
        for (topic, needed) in changelogs.chain([(self.names.catalog(), &CATALOG_SETTINGS[..])]) {
            let settings = self.kafka.topic_settings(&topic)?;
            let value = |name: &str| settings.get(name).map_or("", String::as_str);
            for (name, needed) in needed {
                ensure!(
                    value(name) == *needed,
                    "topic {topic} has {name}={}, and would lose history; set it to {needed}",
                    value(name)
                );
            }
            ensure!(
                value("max.message.bytes").parse().is_ok_and(|bytes: i64| bytes >= MESSAGE_BYTES),
                "topic {topic} needs a max.message.bytes of at least {MESSAGE_BYTES}"
            );
            if let (brokers, Some(replicas)) = self.kafka.brokers_and_replicas(&topic)?
                && replicas < brokers.min(MAX_REPLICAS)
            {
                tracing::warn!("topic {topic} holds history in only {replicas} replicas; give it more");
            }
        }
        Ok(())
    }

    /// The source topics that have a changelog.
    pub(super) fn sources(&self) -> Vec<String> {
        self.link.lock().iter().flat_map(|link| link.terms.changelogs.keys().cloned()).collect()
    }

    /// It must be the very topic that the catalog names.
    pub(super) fn changelog(&self, source: &str) -> Result<Topic> {
        let (name, id) = (self.names.changelog(source), self.changelog_id(source)?);
        let topic = self.describe_known(&name, &id)?;
        self.see_partitions(source, topic.partitions.len());
        Ok(topic)
    }

    pub(super) fn changelog_id(&self, source: &str) -> Result<String> {
        let id = self.link.lock().as_ref().and_then(|link| link.terms.changelogs.get(source).cloned());
        id.with_context(|| format!("the pipeline does not read {source}"))
    }

    pub(super) fn describe_known(&self, name: &str, id: &str) -> Result<Topic> {
        // A broker that has just started may not know of the topic yet.
        for _ in 0..10 {
            if let Some(topic) = self.kafka.describe(name)?.filter(|topic| topic.id == id) {
                return Ok(topic);
            }
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        bail!(Fatal(format!(
            "topic {name}, where this pipeline keeps its history, has been deleted, or {} is another cluster. \
             To go on from what {} holds, `rekap run --standalone`; to start afresh, give another --data-dir",
            self.kafka.name(),
            self.store.directory().path().display()
        )))
    }

    pub fn see_partitions(&self, source: &str, count: usize) {
        let mut partitions = self.partitions.lock();
        let known = partitions.entry(source.to_owned()).or_default();
        *known = (*known).max(count as i32);
    }

    /// Every partition that has history, or that is known to be new.
    pub fn partitions(&self, source: &str) -> Result<i32> {
        let known = || self.partitions.lock().get(source).copied();
        known().map_or_else(|| self.changelog(source).map(|topic| topic.partitions.len() as i32), Ok)
    }

    /// Deletes the consumer group and the internal topics, and so all history. Until it is `confirmed`, it
    /// only names them.
    pub fn drop_pipeline(&self, confirmed: bool) -> Result<Vec<String>> {
        let (name, catalog) = (&self.names.0, self.names.catalog());
        let mut topics = Vec::new();
        for kind in ["changelog", "regroup", "versions"] {
            topics.extend(self.kafka.topics_named(&format!("{name}-rekap-{kind}-"))?);
        }
        let (found, is_linked) = (self.kafka.describe(&catalog)?, self.link.lock().is_some());
        ensure!(
            !is_linked || found.as_ref().is_none_or(|found| found.id == self.catalog_id()),
            "the pipeline {name} in Kafka is not the one that this directory followed; to drop it, give another --data-dir"
        );
        topics.extend(found.map(|_| catalog));
        if confirmed {
            // A worker that has crashed is a member until its session ends.
            let is_deleted = |_| match self.kafka.delete_group(name) {
                Ok(false) => {
                    std::thread::sleep(std::time::Duration::from_secs(1));
                    None
                }
                deleted => Some(deleted),
            };
            (0..12).find_map(is_deleted).ok_or_else(|| anyhow!("workers of {name} are running; stop them first"))??;
            topics.iter().try_for_each(|topic| self.kafka.delete_topic(topic))?;
        }
        let group = (!topics.is_empty()).then(|| format!("the consumer group {name}"));
        Ok(group.into_iter().chain(topics.iter().map(|topic| format!("the topic {topic}"))).collect())
    }
}
