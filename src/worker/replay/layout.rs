//! The builds that a replay stages. Every worker works them out alike, from the same brief.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::Replay;
use super::loss::Loss;
use super::plan::{Action, Plan, SourcePlan};
use crate::log::Topic;
use crate::pipeline::{Source, Summary};
use crate::query::Builds;
use crate::store::{Build, BuildId};
use crate::time::{EVENT_TIMES, Micros};
use crate::worker::deploy::{new_build, parse_time};

/// What a replay's coordinator has settled.
#[derive(Clone, Serialize, Deserialize)]
pub struct Brief {
    pub order: Replay,
    pub topics: BTreeMap<String, Topic>,
    /// By source, for those whose history is to begin earlier: at which offset in each partition.
    pub extensions: BTreeMap<String, Vec<i64>>,
    /// The staged builds are numbered from here.
    pub first_build: BuildId,
    pub attempt: u64,
}

#[derive(Clone)]
pub struct Member {
    pub build: BuildId,
    pub summary: Arc<Summary>,
    pub entry: Build,
}

pub struct StagedSource {
    /// The file's index. Unless the source's times have changed or its history grows, it is also the witness.
    pub index: Member,
    pub same_index: Option<BuildId>,
    /// The live index that has counted the topic, and its copy.
    pub witnessed: Option<(BuildId, BuildId)>,
    pub summaries: Vec<(Member, Action)>,
    pub has_every_summary: bool,
    /// By partition, where it begins, if it reads records from before the source's history began.
    pub extension: Option<Vec<i64>>,
    pub times: Range<Micros>,
}

pub struct Layout {
    pub sources: Vec<StagedSource>,
    /// In the order of their ids. Witnesses that are no more than that come last, after the `current` ones.
    pub members: Vec<Member>,
    pub current: usize,
}

impl Member {
    /// Its entry in the catalog.
    pub fn finished(&self, loss: &Loss, earlier: &[BuildId]) -> Build {
        let earlier = if loss.seam == Micros::MIN { Vec::new() } else { earlier.to_vec() };
        Build {
            seam: loss.seam,
            holes: loss.holes.clone(),
            doubtful_until: loss.doubtful_until,
            earlier,
            ..self.entry.clone()
        }
    }
}

impl Replay {
    pub(super) fn times(&self, source: &Source) -> Result<Range<Micros>> {
        let bound =
            |text: &Option<String>, otherwise| text.as_deref().map_or(Ok(otherwise), |text| parse_time(text, source));
        let times = bound(&self.from, EVENT_TIMES.start)?..bound(&self.to, EVENT_TIMES.end)?;
        ensure!(!times.is_empty(), "--from must be earlier than --to");
        Ok(times)
    }
}

impl SourcePlan<'_> {
    pub fn has_every_summary(&self) -> bool {
        self.summaries.iter().all(|(_, action)| !matches!(action, Action::Keep(_)))
    }
}

impl Layout {
    pub fn new(live: &Builds, plan: &Plan, brief: &Brief) -> Result<Layout> {
        let (mut sources, mut members, mut copies) = (Vec::new(), Vec::new(), Vec::new());
        let mut add = |summary: &Arc<Summary>, entry: Option<&Build>| {
            let entry = entry.cloned().unwrap_or_else(|| new_build(summary, &plan.pipeline.sql));
            members.push(Member {
                build: brief.first_build + members.len() as BuildId,
                summary: summary.clone(),
                entry,
            });
            members[members.len() - 1].clone()
        };
        for planned in plan.sources.iter().filter(|source| source.needs_reading()) {
            let (source, index) = (&planned.index.source, add(planned.index, None));
            let built = planned.summaries.iter().filter(|(_, action)| !matches!(action, Action::Keep(_)));
            let mut summaries: Vec<_> = built.map(|(summary, action)| (add(summary, None), action.clone())).collect();
            let (extension, kept) = (brief.extensions.get(&source.name).cloned(), plan.kept_builds());
            // Retired builds and branches share the source's history, and must grow with it.
            for (&old, entry) in
                live.catalog.builds.iter().filter(|(_, entry)| extension.is_some() && !entry.is_dormant)
            {
                let own = live.summary(old);
                if !kept.values().any(|kept| *kept == old) && !own.is_index() && own.source.has_same_events(source) {
                    summaries
                        .push((add(&own.on(source).map_or(own.clone(), Arc::new), Some(entry)), Action::Rebuild(old)));
                }
            }
            let needs_copy = extension.is_some() || planned.same_index.is_none();
            copies.extend(planned.counted_by.filter(|_| needs_copy).map(|counted| (sources.len(), counted)));
            sources.push(StagedSource {
                witnessed: planned.counted_by.map(|counted| (counted, index.build)),
                same_index: planned.same_index,
                has_every_summary: planned.has_every_summary(),
                times: brief.order.times(source)?,
                index,
                summaries,
                extension,
            });
        }
        for &(source, index) in &copies {
            sources[source].witnessed =
                Some((index, add(live.summary(index), Some(&live.catalog.builds[&index])).build));
        }
        Ok(Layout { sources, current: members.len() - copies.len(), members })
    }
}

impl StagedSource {
    pub fn topic(&self) -> &str {
        &self.index.summary.source.topic
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.summaries.iter().map(|(member, _)| member).chain([&self.index])
    }
}
