//! A pipeline's first run, and the check that later runs are of the same one.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::replay::Plan;
use super::{Engine, Tasks};
use crate::log::{Delivery, Topic};
use crate::operator::{EventReader, Ledger};
use crate::pipeline::{Pipeline, Source, Summary};
use crate::query::{Builds, CellSource};
use crate::store::{Build, BuildId, Command, Edition};
use crate::time::{self, Micros, TimeParser};

/// Where a pipeline's first run begins.
#[derive(Debug, Clone, PartialEq)]
pub enum Start {
    Earliest,
    Latest,
    /// At each partition's first event from this time on.
    Time(String),
}

pub(super) fn new_build(summary: &Summary, sql: &str) -> Build {
    let (name, topic) = (summary.name.clone(), summary.source.topic.clone());
    Build {
        sql: sql.to_owned(),
        name,
        topic,
        shape: summary.shape(),
        seam: Micros::MIN,
        earlier: Vec::new(),
        holes: Vec::new(),
        doubtful_until: Micros::MIN,
        is_dormant: false,
    }
}

/// A time given on the command line, in the source's zone unless it names one.
pub(super) fn parse_time(text: &str, source: &Source) -> Result<Micros> {
    let time = TimeParser::standard(source.spelling.zone)
        .parse(text.trim().as_bytes())
        .filter(|time| time::EVENT_TIMES.contains(time));
    time.with_context(|| format!("{text:?} is not a time like 2024-03-01 or '2024-03-01 12:00:00'"))
}

impl Engine {
    /// Makes `pipeline` the live one if there is none. Otherwise it must mean the same as the live one.
    pub fn adopt(&self, pipeline: &Pipeline, start: &Start) -> Result<()> {
        let live = self.tasks();
        let Some(edition) = &live.builds().catalog.live else { return self.deploy(pipeline, start) };
        if *start != Start::Earliest {
            tracing::info!("--start is for a pipeline's first run; this one goes on from its checkpoint");
        }
        if edition.sql == pipeline.sql {
            return Ok(());
        }
        let plan = Plan::of_edit(live.builds(), pipeline)?;
        match plan.as_rewording(edition) {
            Ok(reworded) => self.pause()?.apply(Command::Reword(reworded)),
            Err(changes) => bail!(
                "the file differs in meaning from the pipeline that runs here: {changes}.\n\
                 See what would be rebuilt with `rekap check FILE`, and adopt it with `rekap replay FILE`"
            ),
        }
    }

    fn deploy(&self, pipeline: &Pipeline, start: &Start) -> Result<()> {
        let mut topics = BTreeMap::new();
        for source in &pipeline.sources {
            let topic = self.log.existing(&source.topic)?;
            let offsets = match start {
                Start::Earliest => topic.partitions.iter().map(|offsets| offsets.start).collect(),
                Start::Latest => topic.partitions.iter().map(|offsets| offsets.end).collect(),
                Start::Time(text) => self.first_offsets_from(source, &topic, parse_time(text, source)?)?,
            };
            topics.insert(&source.name, (topic, offsets));
        }
        let builds = pipeline.indexes_and_summaries().map(|summary| new_build(summary, &pipeline.sql)).collect();
        let catalog = self.store.apply(Command::Stage { purpose: "first run".to_owned(), builds })?;
        let finished = catalog.staged.clone().map(|staged| staged.builds).unwrap_or_default();
        let members: Vec<_> = finished.keys().copied().zip(pipeline.indexes_and_summaries().cloned()).collect();
        let source_of: BTreeMap<BuildId, _> =
            members.iter().map(|(build, summary)| (*build, summary.source.clone())).collect();

        // Each partition's first offset is stored before the pipeline is, so no later run can start elsewhere.
        let count = members.len();
        let tasks = Tasks::new(self.store.clone(), Builds::plan(catalog)?, members, count)?;
        for source in &pipeline.sources {
            let (topic, _) = &topics[&source.name];
            for (partition, offsets) in topic.partitions.iter().enumerate() {
                let first_offset = |build| topics[&source_of[&build].name].1.get(partition).copied().unwrap_or(0);
                let ledger = Ledger { topic_id: topic.id.clone(), known_end: offsets.end, ..Ledger::default() };
                tasks.open(&source.topic, partition as i32, &first_offset, &ledger)?;
            }
        }
        tasks.checkpoint(true)?;
        let builds = finished.iter().map(|(id, build)| (build.name.clone(), *id)).collect();
        let edition = Some(Edition { sql: pipeline.sql.clone(), builds, ..Edition::default() });
        self.pause()?.apply(Command::Finish { finished, replaced: BTreeMap::new(), edition, branch: None })
    }

    /// For each partition, the offset of its first event from `time` on, or else its end. Nothing indexes
    /// records that were never read, so this reads up to there. Events dated in the future are passed over.
    pub(super) fn first_offsets_from(&self, source: &Arc<Source>, topic: &Topic, time: Micros) -> Result<Vec<i64>> {
        let (wanted, mut reader) =
            (time..time::now().max(time + time::DAY), self.log.reader(self.settings.budget.readers())?);
        let mut search = |partition: i32, offsets: &Range<i64>| -> Result<i64> {
            let (mut events, mut found) = (EventReader::new(source, partition, std::iter::empty())?, None);
            reader.follow(0, &source.topic, partition, offsets.start)?;
            while found.is_none() {
                reader.read(Duration::from_millis(100), &mut |_, delivery| {
                    ensure!(
                        !matches!(delivery, Delivery::OutOfRange),
                        "{}/{partition} lost records while it was searched; try again",
                        source.topic
                    );
                    match delivery {
                        Delivery::Records(records) if found.is_none() => {
                            let batch = events.read(records, 0..records.len())?;
                            let first = batch.usable.set_indices().find(|&row| wanted.contains(&batch.times[row]));
                            let is_past_end = records.offset(records.len() - 1) >= offsets.end;
                            found = first.map(|row| records.offset(row)).or(is_past_end.then_some(offsets.end));
                        }
                        _ => found = found.or(Some(offsets.end)),
                    }
                    Ok(())
                })?;
            }
            reader.stop(0);
            Ok(found.unwrap_or(offsets.end).min(offsets.end))
        };
        (0..).zip(&topic.partitions).map(|(partition, offsets)| search(partition, offsets)).collect()
    }
}
