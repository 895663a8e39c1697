//! The embedded log, with batches that are cut at random, and readers and writers that fail on cue.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use rekap::log::{Delivery, EmbeddedLog, Feed, Header, Log, Reader, Records, Topic, Writer};

#[derive(Clone)]
pub struct FlakyLog {
    pub log: EmbeddedLog,
    pub luck: Arc<Mutex<Luck>>,
}

pub struct Luck {
    pub random: fastrand::Rng,
    /// Everything fails after so many more batches or appends, as if the process had died.
    pub batches: u32,
    pub appends: u32,
}

impl Luck {
    fn spend(&mut self, batches: u32, appends: u32) -> Result<()> {
        (self.batches, self.appends) = (self.batches.saturating_sub(batches), self.appends.saturating_sub(appends));
        ensure!(self.batches > 0 && self.appends > 0, "crashed on cue");
        Ok(())
    }
}

struct Flaky<T: ?Sized>(Arc<Mutex<Luck>>, Box<T>);

impl Log for FlakyLog {
    fn name(&self) -> String {
        self.log.name()
    }

    fn describe(&self, topic: &str) -> Result<Option<Topic>> {
        self.log.describe(topic)
    }

    fn create(&self, topic: &str, partitions: i32) -> Result<()> {
        self.log.create(topic, partitions)
    }

    fn delete(&self, topic: &str) -> Result<()> {
        self.log.delete(topic)
    }

    fn writer(&self, topic: &str) -> Result<Box<dyn Writer>> {
        Ok(Box::new(Flaky(self.luck.clone(), self.log.writer(topic)?)))
    }

    fn reader(&self, bytes: usize) -> Result<Box<dyn Reader>> {
        Ok(Box::new(Flaky(self.luck.clone(), self.log.reader(bytes)?)))
    }
}

impl Writer for Flaky<dyn Writer> {
    /// What came before a failure is in the log.
    fn append_with(
        &mut self,
        partition: i32,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[Header],
    ) -> Result<()> {
        let spent = self.0.lock().spend(0, 1);
        spent.inspect_err(|_| drop(self.1.flush()))?;
        self.1.append_with(partition, key, value, headers)
    }

    fn flush(&mut self) -> Result<()> {
        self.1.flush()
    }
}

impl Reader for Flaky<dyn Reader> {
    fn follow(&mut self, feed: Feed, topic: &str, partition: i32, offset: i64) -> Result<()> {
        self.1.follow(feed, topic, partition, offset)
    }

    fn stop(&mut self, feed: Feed) {
        self.1.stop(feed);
    }

    fn keep_headers(&mut self) {
        self.1.keep_headers();
    }

    fn read(&mut self, wait: Duration, deliver: &mut dyn FnMut(Feed, Delivery) -> Result<()>) -> Result<()> {
        let Flaky(luck, reader) = self;
        // Long enough for output to be committed by itself.
        let pause = if luck.lock().random.u8(..8) == 0 { 55 } else { 0 };
        std::thread::sleep(Duration::from_millis(pause));
        reader.read(wait, &mut |feed, delivery| {
            let Delivery::Records(records) = delivery else { return deliver(feed, delivery) };
            let mut unread = records.iter().enumerate();
            while unread.len() > 0 {
                let (size, mut batch) = (1 << luck.lock().random.usize(0..9), Records::default());
                for (at, record) in unread.by_ref().take(size) {
                    batch.push(record);
                    batch.push_headers(|out| out.extend(records.headers(at)));
                }
                luck.lock().spend(1, 0)?;
                deliver(feed, Delivery::Records(&batch))?;
            }
            Ok(())
        })
    }
}
