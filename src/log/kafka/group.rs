//! Membership of a consumer group, and its committed offsets. It reads no records.

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, ConsumerGroupMetadata};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{ClientContext, Offset, TopicPartitionList};

use super::{KafkaLog, Listener, admin, settings_error};
use crate::log::Place;

const TIMEOUT: Duration = Duration::from_secs(3);

/// For each partition, an offset and a note.
pub type Commits = BTreeMap<Place, (i64, String)>;

#[derive(Debug)]
pub enum Rebalance {
    /// It may be of no partitions. It also means that the group has taken this member in.
    Assigned(Vec<Place>),
    /// They stay this member's until it has dealt with the news.
    Revoked(Vec<Place>),
    /// Another member may have them already.
    Lost(Vec<Place>),
}

pub struct Group {
    name: String,
    /// Dropping it would wait for the brokers with no deadline.
    consumer: ManuallyDrop<BaseConsumer<Inbox>>,
}

#[derive(Default)]
struct Inbox {
    listener: Listener,
    rebalance: Mutex<Option<Rebalance>>,
}

impl ClientContext for Inbox {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.listener.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.listener.error(error, reason);
    }
}

impl ConsumerContext for Inbox {
    fn rebalance(&self, consumer: &BaseConsumer<Inbox>, event: RDKafkaRespErr, list: &mut TopicPartitionList) {
        let places = list.elements().iter().map(|place| (place.topic().to_owned(), place.partition())).collect();
        *self.rebalance.lock() = Some(match event {
            RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS => Rebalance::Assigned(places),
            _ if consumer.assignment_lost() => Rebalance::Lost(places),
            _ => Rebalance::Revoked(places),
        });
    }
}

impl Group {
    /// It is no member until it subscribes. One that comes back as the same `instance` takes its old place at once.
    pub fn new(log: &KafkaLog, name: &str, instance: &str) -> Result<Group> {
        let defaults = [
            ("heartbeat.interval.ms", 1000),
            ("session.timeout.ms", 10_000),
            ("topic.metadata.refresh.interval.ms", 2000),
        ];
        let mut config = log.config(&defaults.map(|(key, value)| (key, value.to_string())));
        config
            .set("enable.auto.commit", "false")
            .set("group.id", name)
            .set("group.instance.id", instance)
            .set("group.protocol", "classic")
            // So that asking for offsets does not wait for open transactions, and ends lie beyond them.
            .set("isolation.level", "read_uncommitted")
            .set("partition.assignment.strategy", "cooperative-sticky");
        let consumer = config.create_with_context(Inbox::default()).map_err(settings_error)?;
        Ok(Group { name: name.to_owned(), consumer: ManuallyDrop::new(consumer) })
    }

    pub fn subscribe(&self, topics: &[String]) -> Result<()> {
        let topics: Vec<_> = topics.iter().map(String::as_str).collect();
        self.consumer.subscribe(&topics).with_context(|| format!("cannot join the consumer group {}", self.name))
    }

    /// Waits for news. A rebalance goes on only when `handle` has returned.
    pub fn poll(&self, wait: Duration, handle: impl FnOnce(Rebalance) -> Result<()>) -> Result<()> {
        use RDKafkaErrorCode::*;
        if let Some(Err(error)) = self.consumer.poll(wait) {
            let code = self.consumer.client().fatal_error().map(|(code, _)| code).or(error.rdkafka_error_code());
            match code {
                Some(FencedInstanceId) => {
                    bail!("another worker has joined {} with this one's --instance-id", self.name)
                }
                Some(
                    code @ (GroupAuthorizationFailed
                    | InconsistentGroupProtocol
                    | InvalidSessionTimeout
                    | GroupMaxSizeReached),
                ) => bail!("cannot join the consumer group {}: {code}", self.name),
                _ if self.consumer.client().fatal_error().is_some() => bail!("consumer group {}: {error}", self.name),
                _ => tracing::debug!("consumer group {}: {error}", self.name),
            }
        }
        let Some(rebalance) = self.consumer.context().rebalance.lock().take() else { return Ok(()) };
        let is_assignment = matches!(rebalance, Rebalance::Assigned(_));
        let (handled, nothing) = (handle(rebalance), TopicPartitionList::new());
        // The library tracks the assignment by itself. Naming the partitions here would have it fetch them.
        if is_assignment {
            self.consumer.incremental_assign(&nothing)?;
        } else {
            self.consumer.incremental_unassign(&nothing)?;
        }
        handled
    }

    /// With `keeps_place`, the others wait for this instance to come back until its session ends.
    pub fn leave(&self, keeps_place: bool) {
        let deadline = Instant::now() + TIMEOUT;
        let acknowledge = || drop(self.poll(Duration::from_millis(1), |_| Ok(())));
        if !keeps_place {
            // The reply to a request comes after whatever leaving the subscription has caused.
            self.consumer.unsubscribe();
            drop(self.consumer.subscription());
            (0..3).for_each(|_| acknowledge());
        }
        drop(self.consumer.close_queue());
        while !self.consumer.closed() && Instant::now() < deadline {
            acknowledge();
        }
    }

    /// What proves to the brokers that this member has the partitions that it had when this returned.
    pub(super) fn credentials(&self) -> Option<ConsumerGroupMetadata> {
        // In this order, since losing the assignment resets the proof to one that an empty group accepts.
        self.consumer.group_metadata().filter(|_| !self.consumer.assignment_lost())
    }

    /// Fails if this is no longer a member.
    pub fn commit(&self, commits: &Commits) -> Result<()> {
        let committed = self.consumer.commit(&list_of(commits)?, CommitMode::Sync);
        committed.with_context(|| format!("cannot commit to the consumer group {}", self.name))
    }

    /// For offsets that are only for show.
    pub fn commit_unchecked(&self, commits: &Commits) {
        drop(list_of(commits).map(|list| self.consumer.commit(&list, CommitMode::Async)));
    }

    /// Those of the `places` that have a commit.
    pub fn committed(&self, places: &[Place]) -> Result<Commits> {
        let mut asked = TopicPartitionList::new();
        for (topic, partition) in places {
            asked.add_partition(topic, *partition);
        }
        let found = self.consumer.committed_offsets(asked, TIMEOUT);
        let found = found.with_context(|| format!("cannot read the offsets of the consumer group {}", self.name))?;
        let commit = |place: rdkafka::topic_partition_list::TopicPartitionListElem| match place.offset() {
            Offset::Offset(offset) => {
                Some(((place.topic().to_owned(), place.partition()), (offset, place.metadata().to_owned())))
            }
            _ => None,
        };
        Ok(found.elements().into_iter().filter_map(commit).collect())
    }

    /// Whether it has a member that is not `instance`.
    pub fn has_others(&self, instance: &str) -> Result<bool> {
        let listed = self.consumer.fetch_group_list(Some(&self.name), TIMEOUT)?;
        Ok(listed
            .groups()
            .iter()
            .flat_map(|group| group.members())
            .any(|member| !member.id().starts_with(&format!("{instance}-"))))
    }

    /// Each partition's end, counting records whose transactions are still open.
    pub fn high_watermarks(&self, topic: &str, partitions: i32) -> Result<Vec<i64>> {
        admin::offsets(&self.consumer, topic, partitions, Offset::End)
    }
}

pub(super) fn list_of(commits: &Commits) -> Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for ((topic, partition), (offset, note)) in commits {
        let mut place = list.add_partition(topic, *partition);
        place.set_offset(Offset::Offset(*offset))?;
        place.set_metadata(note);
    }
    Ok(list)
}
