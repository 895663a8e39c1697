//! Describing topics.

use std::ffi::{CStr, CString};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rdkafka::bindings::*;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::{Offset, TopicPartitionList};

use super::Listener;
use crate::log::Topic;

pub const TIMEOUT: Duration = Duration::from_secs(10);
pub const RETRY_PAUSE: Duration = Duration::from_millis(10);

pub fn describe(client: &BaseConsumer<Listener>, topic: &str) -> Result<Option<Topic>> {
    // A new partition has no leader for a moment, and neither has one whose broker is restarting.
    let deadline = Instant::now() + TIMEOUT;
    loop {
        let Some((id, partitions)) = identify(client, topic)? else { return Ok(None) };
        let ends = offsets(client, topic, partitions, Offset::Beginning)
            .and_then(|starts| Ok((starts, offsets(client, topic, partitions, Offset::End)?)));
        match ends {
            Ok((starts, ends)) => {
                let partitions = starts.into_iter().zip(ends).map(|(start, end)| start..end.max(start)).collect();
                return Ok(Some(Topic { id, partitions }));
            }
            Err(error) if Instant::now() > deadline => return Err(error),
            Err(_) => std::thread::sleep(RETRY_PAUSE),
        }
    }
}

pub fn offsets(
    client: &BaseConsumer<impl ConsumerContext>,
    topic: &str,
    partitions: i32,
    which: Offset,
) -> Result<Vec<i64>> {
    let mut asked = TopicPartitionList::new();
    for partition in 0..partitions {
        asked.add_partition_offset(topic, partition, which)?;
    }
    let found = client.offsets_for_times(asked, TIMEOUT)?;
    let offset = |partition| {
        let element = found.find_partition(topic, partition).context("the broker left out a partition")?;
        element.error()?;
        element.offset().to_raw().filter(|offset| *offset >= 0).context("the broker gave no offset")
    };
    (0..partitions).map(offset).collect()
}

/// The topic's id and its number of partitions. Only the raw interface tells the id.
pub fn identify(client: &BaseConsumer<Listener>, topic: &str) -> Result<Option<(String, i32)>> {
    let (native, name) = (client.client().native_ptr(), CString::new(topic)?);
    // SAFETY: each object is destroyed once, and librdkafka has copied the request by then. The
    // event always comes, as an error at the latest when the request times out.
    unsafe {
        let queue = rd_kafka_queue_new(native);
        let topics = rd_kafka_TopicCollection_of_topic_names(&mut name.as_ptr(), 1);
        let options = rd_kafka_AdminOptions_new(native, rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS);
        let mut reason = [0; 64];
        rd_kafka_AdminOptions_set_request_timeout(
            options,
            TIMEOUT.as_millis() as i32,
            reason.as_mut_ptr(),
            reason.len(),
        );
        rd_kafka_DescribeTopics(native, topics, options, queue);
        let event = rd_kafka_queue_poll(queue, -1);
        let identity = read_identity(event);
        rd_kafka_event_destroy(event);
        rd_kafka_AdminOptions_destroy(options);
        rd_kafka_TopicCollection_destroy(topics);
        rd_kafka_queue_destroy(queue);
        identity
    }
}

/// # Safety
/// `event` is null or the live result of `rd_kafka_DescribeTopics`.
unsafe fn read_identity(event: *mut rd_kafka_event_t) -> Result<Option<(String, i32)>> {
    ensure!(!event.is_null(), "the request was interrupted");
    // SAFETY: every pointer below belongs to the event, and is checked where it may be absent.
    unsafe {
        let text = |pointer| CStr::from_ptr(pointer).to_string_lossy().into_owned();
        if RDKafkaErrorCode::from(rd_kafka_event_error(event)) != RDKafkaErrorCode::NoError {
            bail!(text(rd_kafka_event_error_string(event)));
        }
        let mut count = 0;
        let topics = rd_kafka_DescribeTopics_result_topics(rd_kafka_event_DescribeTopics_result(event), &mut count);
        ensure!(count == 1, "the broker described {count} topics");
        let error = rd_kafka_TopicDescription_error(*topics);
        match RDKafkaErrorCode::from(rd_kafka_error_code(error)) {
            RDKafkaErrorCode::NoError => {}
            RDKafkaErrorCode::UnknownTopicOrPartition => return Ok(None),
            code => return Err(code.into()),
        }
        rd_kafka_TopicDescription_partitions(*topics, &mut count);
        Ok(Some((text(rd_kafka_Uuid_base64str(rd_kafka_TopicDescription_topic_id(*topics))), count as i32)))
    }
}
