//! `rekap produce`.

mod input;

use std::io::{BufRead, Read};
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use indicatif::HumanCount;
use parking_lot::Mutex;

use self::input::{Input, InputFormat};
use super::Exit;
use super::site::Site;
use crate::format::top_level_field;
use crate::log::{MAX_PARTITIONS, MAX_RECORD_BYTES, Writer, partition_for_key};

/// What comes through a pipe is flushed this often, so that it need not wait for more.
const FLUSH_INTERVAL: Duration = Duration::from_millis(100);

/// Appends JSON Lines or CSV to a topic as JSON records, creating the topic if need be
#[derive(Args)]
#[command(after_help = "Example:\n  rekap produce sales sales.csv --partitions 4 --key user_id")]
pub struct Produce {
    topic: String,
    /// Without any, or as -, stdin is read
    files: Vec<PathBuf>,
    /// How many partitions a new topic gets [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..=MAX_PARTITIONS as i64))]
    partitions: Option<i32>,
    /// The field whose value is each record's key, and picks its partition
    #[arg(long, value_name = "FIELD")]
    key: Option<String>,
    /// [default: by the file's name, or else by its first lines]
    #[arg(long, value_enum)]
    format: Option<InputFormat>,
    /// What separates CSV cells, such as ';' or tab [default: detected]
    #[arg(long, value_name = "CHAR", value_parser = parse_separator)]
    separator: Option<u8>,
}

fn parse_separator(text: &str) -> Result<u8> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        &[separator] => Ok(separator),
        _ => anyhow::bail!("give one character, or tab"),
    }
}

/// Spreads records over a topic's partitions: by key, as Kafka's Java client does, or else in turn.
struct Appender<'a> {
    writer: Mutex<Box<dyn Writer>>,
    partitions: i32,
    key_field: Option<&'a str>,
}

#[derive(Default)]
struct Counts {
    records: u64,
    without_key: u64,
}

impl Produce {
    pub fn run(self, site: &Site) -> Result<Exit> {
        let files = if self.files.is_empty() { vec!["-".into()] } else { self.files };
        // Every file is opened, and every CSV file read, before anything is appended.
        let inputs =
            files.iter().map(|path| Input::open(path, self.format, self.separator)).collect::<Result<Vec<_>>>()?;
        let log = site.log()?;
        if log.describe(&self.topic)?.is_none() {
            log.create(&self.topic, self.partitions.unwrap_or(1))?;
        }
        let partitions = log.existing(&self.topic)?.partitions.len() as i32;
        if self.partitions.is_some_and(|wanted| wanted != partitions) {
            tracing::warn!("{} already exists, and keeps its {partitions} partitions", self.topic);
        }
        let appender =
            Appender { writer: Mutex::new(log.writer(&self.topic)?), partitions, key_field: self.key.as_deref() };
        let mut counts = Counts::default();
        let appended = inputs.into_iter().try_for_each(|input| appender.append(input, &mut counts));
        appender.writer.lock().flush()?;
        appended.with_context(|| format!("stopped after appending {} records", HumanCount(counts.records)))?;
        tracing::info!("appended {} records to {} in {}", HumanCount(counts.records), self.topic, log.name());
        if let Some(key) = self.key.as_ref().filter(|_| counts.without_key > 0) {
            tracing::warn!("{} records have no {key}, and went in without a key", HumanCount(counts.without_key));
        }
        Ok(Exit::Done)
    }
}

impl Appender<'_> {
    fn append(&self, mut input: Input, counts: &mut Counts) -> Result<()> {
        let (is_reading, ended) = mpsc::channel::<()>();
        let is_pipe = input.is_pipe;
        std::thread::scope(|scope| {
            let flusher = scope.spawn(move || -> Result<()> {
                while is_pipe && ended.recv_timeout(FLUSH_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    self.writer.lock().flush()?;
                }
                Ok(())
            });
            let appended = self.append_lines(&mut input, counts, || is_pipe && flusher.is_finished());
            drop(is_reading);
            flusher.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(appended)
        })
    }

    fn append_lines(&self, input: &mut Input, counts: &mut Counts, has_failed: impl Fn() -> bool) -> Result<()> {
        let mut line = Vec::new();
        for number in 1u64.. {
            line.clear();
            let place = || format!("{}, line {number}", input.name);
            if input
                .lines
                .by_ref()
                .take(MAX_RECORD_BYTES as u64 + 2)
                .read_until(b'\n', &mut line)
                .with_context(place)?
                == 0
                || has_failed()
            {
                break;
            }
            let value = line.strip_suffix(b"\n").map_or(&line[..], |line| line.strip_suffix(b"\r").unwrap_or(line));
            ensure!(
                value.len() <= MAX_RECORD_BYTES,
                "{} is longer than the {} MiB that a record may be",
                place(),
                MAX_RECORD_BYTES >> 20
            );
            if value.trim_ascii().is_empty() {
                continue;
            }
            let key = self.key_field.and_then(|field| top_level_field(value, field));
            let in_turn = (counts.without_key % self.partitions as u64) as i32;
            let partition = key.as_ref().map_or(in_turn, |key| partition_for_key(key, self.partitions));
            self.writer.lock().append(partition, key.as_deref(), Some(value)).with_context(place)?;
            counts.records += 1;
            counts.without_key += u64::from(key.is_none());
        }
        Ok(())
    }
}
