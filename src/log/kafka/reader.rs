//! Reading Kafka partitions from given offsets.
//!
//! This uses librdkafka's queue interface directly: it hands over all that has arrived under one
//! lock, where `poll` costs an allocation and several locks for each record. It needs no consumer
//! group, so it writes nothing to the cluster.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_void};
use std::ops::RangeInclusive;
use std::ptr::{null, null_mut};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use rdkafka::bindings::*;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::RDKafkaErrorCode;

use super::{KafkaLog, Listener, consumer};
use crate::log::{Delivery, Feed, Header, Reader, Record, Records, write_headers};

/// Larger fetches are no faster. A broker sends a producer's batch whole, whatever was asked for.
const FETCH_BYTES: RangeInclusive<usize> = 32_000..=1_000_000;
/// A fetch is limited as it is compressed, and takes up to this many times that once it is queued.
const FETCH_GROWTH: usize = 64;
/// What a queued record costs besides its bytes.
const RECORD_OVERHEAD_BYTES: usize = 400;

type Partition = (*mut rd_kafka_topic_t, i32);

pub struct KafkaReader {
    client: BaseConsumer<Listener>,
    queue: *mut rd_kafka_queue_t,
    feeds: HashMap<Partition, Feed>,
    records: Records,
    keeps_headers: bool,
}

// SAFETY: librdkafka's handles may be used from any thread.
unsafe impl Send for KafkaReader {}

impl KafkaReader {
    pub fn new(log: &KafkaLog, buffer_bytes: usize, lets_gather: bool) -> Result<KafkaReader> {
        // Records are held three times over: being folded, queued, and being fetched.
        let queue_bytes = buffer_bytes / 3;
        let fetch_bytes = (buffer_bytes / FETCH_GROWTH).clamp(*FETCH_BYTES.start(), *FETCH_BYTES.end());
        let defaults = [
            ("fetch.max.bytes", fetch_bytes),
            ("fetch.min.bytes", if lets_gather { fetch_bytes / 2 } else { 1 }),
            ("fetch.queue.backoff.ms", 1),
            ("fetch.wait.max.ms", if lets_gather { 35 } else { 50 }),
            ("queued.max.messages.kbytes", (queue_bytes / 2 / 1024).max(1)),
            ("queued.min.messages", (queue_bytes / 2 / RECORD_OVERHEAD_BYTES).clamp(1, 10_000)),
        ];
        let mut config = log.config(&defaults.map(|(key, value)| (key, value.to_string())));
        // It matters only to producers, but librdkafka refuses a fetch that is smaller.
        config.set("message.max.bytes", FETCH_BYTES.start().to_string());
        let client = consumer(config, Listener::default())?;
        // SAFETY: the queue is destroyed in `drop`, before its client.
        let queue = unsafe { rd_kafka_queue_new(client.client().native_ptr()) };
        Ok(KafkaReader { client, queue, feeds: HashMap::new(), records: Records::default(), keeps_headers: false })
    }
}

impl Reader for KafkaReader {
    fn follow(&mut self, feed: Feed, topic: &str, partition: i32, offset: i64) -> Result<()> {
        let name = CString::new(topic)?;
        // SAFETY: the handle is counted by reference, and each feed holds one until it stops.
        unsafe {
            let failure =
                || format!("cannot read {topic}/{partition}: {}", RDKafkaErrorCode::from(rd_kafka_last_error()));
            let handle = rd_kafka_topic_new(self.client.client().native_ptr(), name.as_ptr(), null_mut());
            ensure!(!handle.is_null(), failure());
            self.feeds.insert((handle, partition), feed);
            ensure!(rd_kafka_consume_start_queue(handle, partition, offset, self.queue) == 0, failure());
        }
        Ok(())
    }

    fn stop(&mut self, feed: Feed) {
        for ((handle, partition), _) in self.feeds.extract_if(|_, followed| *followed == feed) {
            // SAFETY: this gives up the reference that `follow` took.
            unsafe {
                rd_kafka_consume_stop(handle, partition);
                rd_kafka_topic_destroy(handle);
            }
        }
    }

    fn keep_headers(&mut self) {
        self.keeps_headers = true;
    }

    fn read(&mut self, wait: Duration, deliver: &mut dyn FnMut(Feed, Delivery) -> Result<()>) -> Result<()> {
        unsafe extern "C" fn on_message(message: *mut rd_kafka_message_t, drain: *mut c_void) {
            // SAFETY: `drain` is the value below, and the message lives until this returns.
            unsafe { (*drain.cast::<Drain>()).accept(&*message) }
        }
        let mut drain = Drain {
            feeds: &self.feeds,
            records: &mut self.records,
            keeps_headers: self.keeps_headers,
            deliver,
            current: (null_mut(), 0),
            result: Ok(()),
        };
        // SAFETY: the callback runs only within this call, on this thread.
        unsafe {
            rd_kafka_consume_callback_queue(
                self.queue,
                wait.as_millis() as i32,
                Some(on_message),
                (&raw mut drain).cast(),
            )
        };
        drain.deliver_records();
        self.client.poll(Duration::ZERO);
        drain.result
    }
}

impl Drop for KafkaReader {
    fn drop(&mut self) {
        for feed in self.feeds.values().copied().collect::<Vec<_>>() {
            self.stop(feed);
        }
        // SAFETY: nothing uses the queue any more.
        unsafe { rd_kafka_queue_destroy(self.queue) }
    }
}

fn headers_of(message: &rd_kafka_message_t) -> impl Iterator<Item = Header<'_>> {
    let (mut headers, found) = (null_mut(), rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR);
    // SAFETY: the headers belong to the message, and each has a name and a value that is null or has its length.
    unsafe {
        let count =
            if rd_kafka_message_headers(message, &mut headers) == found { rd_kafka_header_cnt(headers) } else { 0 };
        (0..count).map(move |at| {
            let (mut name, mut value, mut length) = (null(), null(), 0);
            rd_kafka_header_get_all(headers, at, &mut name, &mut value, &mut length);
            let value = if value.is_null() { &[][..] } else { std::slice::from_raw_parts(value.cast(), length) };
            (CStr::from_ptr(name).to_str().unwrap_or_default(), value)
        })
    }
}

/// Gathers one call's messages into batches. After an error it delivers nothing more.
struct Drain<'a> {
    feeds: &'a HashMap<Partition, Feed>,
    records: &'a mut Records,
    keeps_headers: bool,
    deliver: &'a mut dyn FnMut(Feed, Delivery) -> Result<()>,
    /// Whose records are being gathered.
    current: Partition,
    result: Result<()>,
}

impl Drain<'_> {
    #[inline]
    fn accept(&mut self, message: &rd_kafka_message_t) {
        let is_record = message.err == rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR;
        if !is_record || (message.rkt, message.partition) != self.current || self.records.is_full() {
            self.deliver_records();
            self.current = (message.rkt, message.partition);
        }
        if !is_record {
            return self.accept_error(message);
        }
        // SAFETY: a message's key and value are null or have their stated lengths.
        let (timestamp_ms, key, value) = unsafe {
            let bytes = |start: *mut c_void, length| {
                (!start.is_null()).then(|| std::slice::from_raw_parts(start.cast(), length))
            };
            (
                rd_kafka_message_timestamp(message, null_mut()),
                bytes(message.key, message.key_len),
                bytes(message.payload, message.len),
            )
        };
        self.records.push(Record {
            offset: message.offset,
            timestamp_ms: (timestamp_ms >= 0).then_some(timestamp_ms),
            key,
            value,
        });
        if self.keeps_headers {
            self.records.push_headers(|out| write_headers(headers_of(message), out));
        }
    }

    #[cold]
    fn accept_error(&mut self, message: &rd_kafka_message_t) {
        use RDKafkaErrorCode::*;
        // SAFETY: a message with an error has a description, and a topic unless that is null.
        let (reason, topic) = unsafe {
            let text = |pointer| CStr::from_ptr(pointer).to_string_lossy();
            (
                text(rd_kafka_message_errstr(message)),
                (!message.rkt.is_null()).then(|| text(rd_kafka_topic_name(message.rkt))),
            )
        };
        let place = format!("{}/{}", topic.unwrap_or_default(), message.partition);
        let delivery = match RDKafkaErrorCode::from(message.err) {
            PartitionEOF => Delivery::End(message.offset),
            AutoOffsetReset | OffsetOutOfRange | LogTruncation => Delivery::OutOfRange,
            // These pass, or else the next look at the topic says what became of it.
            UnknownTopicOrPartition | UnknownTopic | UnknownPartition | UnknownTopicId | BrokerTransportFailure => {
                return tracing::warn!("reading {place}: {reason}");
            }
            // librdkafka would skip what it cannot check or decompress.
            _ if self.result.is_ok() => return self.result = Err(anyhow!("cannot read {place}: {reason}")),
            _ => return,
        };
        if let (Ok(()), Some(&feed)) = (&self.result, self.feeds.get(&self.current)) {
            self.result = (self.deliver)(feed, delivery);
        }
    }

    fn deliver_records(&mut self) {
        if let (Ok(()), Some(&feed), false) = (&self.result, self.feeds.get(&self.current), self.records.is_empty()) {
            self.result = (self.deliver)(feed, Delivery::Records(self.records));
        }
        self.records.clear();
    }
}
