//! Replay: building from the log beside the live summaries, and switching over.
//!
//! A replay folds into staged builds, which no query sees, until they stand at exactly the live
//! offsets. One of them is a *witness*: a fresh copy of the source's index. Wherever it counts fewer
//! events than the live index, the log has lost records, whether to retention or to compaction. That
//! decides each build's fate, and one catalog command then makes the switch.

mod check;
mod compare;
pub mod loss;
mod plan;
mod staging;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
pub use plan::Plan;
use serde::{Deserialize, Serialize};

use self::loss::Loss;
use self::plan::Action;
use self::staging::{Member, Staging};
use super::engine::Pause;
use super::{Engine, Outcome, Report, Start, Stop};
use crate::pipeline::Pipeline;
use crate::query::CellSource;
use crate::store::{Build, BuildId, Command, Edition};
use crate::time::{self, Micros};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Replay {
    /// A pipeline file to adopt.
    pub sql: Option<String>,
    /// The summaries to rebuild.
    pub only: Vec<String>,
    pub from: Option<String>,
    pub to: Option<String>,
    pub branch: Option<String>,
    /// Compare with the stored cells, and change nothing.
    pub verify: bool,
}

/// What becomes of a staged summary.
enum Fate {
    /// It is a new build, with this entry in the catalog.
    Adopt(Build),
    /// It holds all that an old build does, and takes its place.
    Replace(BuildId, Build),
    /// The old build stays, and takes those whole buckets that came out differently.
    Mend(BuildId),
}

impl Engine {
    pub(super) fn replay(&self, order: &Replay, stop: Stop, report: &mut dyn FnMut(Report)) -> Result<Outcome> {
        let file = order.sql.as_deref().map(Pipeline::plan).transpose()?;
        if let (Some(pipeline), None) = (&file, &self.store.catalog().live) {
            let is_plain = order.only.is_empty() && (&order.from, &order.to, &order.branch) == (&None, &None, &None);
            ensure!(is_plain, "there is no pipeline here yet; start one with `rekap run FILE`");
            self.adopt(pipeline, &Start::Earliest)?;
            return Ok(Outcome::of(
                pipeline.summaries.iter().map(|summary| format!("{}: built", summary.name)).collect(),
            ));
        }
        let live = self.tasks();
        let current = live.builds().view(None)?;
        let plan = Plan::new(live.builds(), file.as_ref().unwrap_or(current.pipeline), order)?;
        let mut staging = Staging::begin(self, &live, &plan, order, report)?;

        let mut pause = staging.catch_up(stop, report)?;
        let mut findings = BTreeMap::new();
        let mended: Vec<_> = staging
            .fates()?
            .into_iter()
            .filter_map(
                |(member, fate, loss)| if let Fate::Mend(old) = fate { Some((member, old, loss)) } else { None },
            )
            .collect();
        if !mended.is_empty() {
            let mut comparison = compare::Comparison::at(&pause.tasks, &staging.tasks, &mended);
            drop(pause);
            findings = comparison.run(stop)?;
            drop(comparison);
            pause = staging.catch_up(stop, report)?;
        }
        let mut outcome = self.finish(&staging, &plan, order, pause, &findings)?;
        outcome.tally = staging.tally();
        Ok(outcome)
    }

    fn finish(
        &self,
        staging: &Staging,
        plan: &Plan,
        order: &Replay,
        pause: Pause,
        findings: &BTreeMap<BuildId, compare::Findings>,
    ) -> Result<Outcome> {
        let (mut finished, mut replaced, mut outcome) = (BTreeMap::new(), BTreeMap::new(), Outcome::default());
        let mut builds = plan.kept_builds();
        let fates = staging.fates()?;
        let indexes = staging.index_fates(&fates)?;
        for (member, fate, loss) in fates.into_iter().chain(indexes) {
            let (name, zone) = (&member.summary.name, member.summary.source.spelling.zone);
            let since = |build: &Build| match build.seam {
                Micros::MIN => String::new(),
                seam if build.earlier.is_empty() => format!(" from {}, its seam", time::display(seam, zone)),
                seam => {
                    format!(" from {}, its seam; the earlier build serves the time before", time::display(seam, zone))
                }
            };
            let line = match fate {
                Fate::Adopt(build) => {
                    let line = format!("{name}: built{}", since(&build));
                    builds.insert(name.clone(), member.build);
                    finished.insert(member.build, build);
                    line
                }
                Fate::Replace(old, build) => {
                    let role = if builds.values().any(|kept| *kept == old) { "" } else { " (not live)" };
                    let line = format!("{name}{role}: rebuilt{}", since(&build));
                    builds.values_mut().filter(|kept| **kept == old).for_each(|kept| *kept = member.build);
                    finished.insert(member.build, build);
                    replaced.insert(old, member.build);
                    line
                }
                Fate::Mend(old) => {
                    let found = findings.get(&old).cloned().unwrap_or_default();
                    if !order.verify {
                        found.mend(&pause.tasks, old, member, &loss)?;
                    }
                    outcome.has_differences |= order.verify && !found.is_clean();
                    found.describe(&member.summary, &loss, order.verify)
                }
            };
            outcome.lines.extend((!member.summary.is_index()).then_some(line));
        }
        outcome.lines.extend(plan.unbuilt_lines().filter(|_| order.sql.is_some()));

        staging.hand_over(&pause.tasks, &finished)?;
        let live = pause.tasks.builds().catalog.edition(None)?;
        let joined = live.joined.iter().map(|build| *replaced.get(build).unwrap_or(build));
        let edition = Edition { sql: plan.pipeline.sql.clone(), joined: joined.collect(), builds };
        let edition = (order.sql.is_some() || order.branch.is_some()).then_some(edition);
        pause.apply(Command::Finish { finished, replaced, edition, branch: order.branch.clone() })?;
        outcome.lines.extend(order.branch.iter().map(|branch| format!("ask it with `rekap query --branch {branch}`, compare with `rekap diff {branch}`, and adopt it with `rekap promote {branch}`")));
        Ok(outcome)
    }
}

impl Staging<'_> {
    /// Of the summaries. The live tasks must be paused, with the staged ones at their offsets.
    fn fates(&self) -> Result<Vec<(&Member, Fate, Loss)>> {
        let (catalog, mut fates) = (&self.live.builds().catalog, Vec::new());
        for source in &self.sources {
            let loss = self.loss(source)?;
            for (member, action) in &source.summaries {
                let fate = match action {
                    Action::Rebuild(old) => {
                        let before = &catalog.builds[old];
                        let holds_as_much = !self.order.verify
                            && self.order.to.is_none()
                            && loss.seam <= before.seam
                            && loss.holes.is_empty();
                        if holds_as_much {
                            Fate::Replace(*old, member.finished(&loss, &before.earlier))
                        } else {
                            Fate::Mend(*old)
                        }
                    }
                    Action::Build(earlier) => Fate::Adopt(member.finished(&loss, earlier)),
                    Action::Keep(_) => continue,
                };
                ensure!(
                    !(source.is_extension && matches!(fate, Fate::Mend(_))),
                    "history cannot be extended: compaction has removed records of {} that only the summaries still hold",
                    member.summary.source.topic
                );
                fates.push((member, fate, loss.clone()));
            }
        }
        Ok(fates)
    }

    /// An index is replaced only together with all of its summaries, since its ledger speaks for them.
    fn index_fates(&self, of_summaries: &[(&Member, Fate, Loss)]) -> Result<Vec<(&Member, Fate, Loss)>> {
        let mut fates = Vec::new();
        for source in &self.sources {
            let loss = self.loss(source)?;
            let is_mended = |member: &Member| {
                of_summaries
                    .iter()
                    .any(|(theirs, fate, _)| theirs.build == member.build && matches!(fate, Fate::Mend(_)))
            };
            let is_all_new = source.has_every_summary && !source.summaries.iter().any(|(member, _)| is_mended(member));
            let fate = match source.same_index {
                None => Fate::Adopt(source.index.finished(&loss, &[])),
                Some(old)
                    if is_all_new
                        && loss.seam == Micros::MIN
                        && loss.holes.is_empty()
                        && self.order.branch.is_none()
                        && !self.order.verify =>
                {
                    Fate::Replace(old, source.index.finished(&loss, &[]))
                }
                Some(_) => continue,
            };
            fates.push((&source.index, fate, loss));
        }
        Ok(fates)
    }
}
