//! A replay's staged builds, and bringing them to the live offsets.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::Replay;
use super::loss::{self, Loss};
use super::plan::{Action, Plan, SourcePlan};
use crate::log::Topic;
use crate::operator::{Ledger, Tally, Task};
use crate::pipeline::Summary;
use crate::query::{Builds, CellSource};
use crate::store::{Build, BuildId, Command};
use crate::time::{self, EVENT_TIMES, Micros};
use crate::worker::deploy::{new_build, parse_time};
use crate::worker::drive::{Drive, Ends};
use crate::worker::engine::{GAP_ADVICE, Pause};
use crate::worker::{Engine, Report, Stop, Tasks};

/// The live tasks are paused for the last round only after one that took less than this.
const SHORT_ROUND: Duration = Duration::from_millis(400);

pub struct Member {
    pub build: BuildId,
    pub summary: Arc<Summary>,
    entry: Build,
}

pub struct StagedSource {
    /// The file's index. Unless the source's times have changed or its history grows, it is also the witness.
    pub index: Member,
    pub same_index: Option<BuildId>,
    /// The live index that has counted the topic, and its copy.
    witnessed: Option<(BuildId, BuildId)>,
    pub summaries: Vec<(Member, Action)>,
    pub has_every_summary: bool,
    /// Whether it reads records from before the source's history began.
    pub is_extension: bool,
    /// By partition, where an extension begins.
    first_offsets: Vec<i64>,
    times: Range<Micros>,
}

pub struct Staging<'a> {
    engine: &'a Engine,
    pub live: &'a Tasks,
    pub order: &'a Replay,
    pub tasks: Tasks,
    pub sources: Vec<StagedSource>,
    topics: BTreeMap<String, Topic>,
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

impl<'a> Staging<'a> {
    pub fn begin(
        engine: &'a Engine,
        live: &'a Tasks,
        plan: &Plan,
        order: &'a Replay,
        report: &mut dyn FnMut(Report),
    ) -> Result<Staging<'a>> {
        let (mut topics, mut sources, mut entries) = (BTreeMap::new(), Vec::new(), Vec::new());
        // Members are numbered from 0 until their ids are minted. Witnesses that are no more than that come last.
        let mut copies = Vec::new();
        for source in plan.sources.iter().filter(|source| source.needs_reading()) {
            let name = &source.index.source.topic;
            let topic = engine.log.existing(name)?;
            refuse_gaps(live, name, &topic)?;
            let mut member = |summary: &Arc<Summary>| {
                let entry = new_build(summary, &plan.pipeline.sql);
                entries.push((entry.clone(), summary.clone()));
                Member { build: entries.len() as BuildId - 1, summary: summary.clone(), entry }
            };
            let mut staged = StagedSource::new(engine, live, source, &topic, order, &mut member)?;
            // Retired builds and branches share the source's history, and must grow with it.
            let others = live.builds().catalog.builds.iter().filter(|_| staged.is_extension);
            for (&old, entry) in
                others.filter(|(old, entry)| !entry.is_dormant && !plan.kept_builds().values().any(|kept| kept == *old))
            {
                let own = live.builds().summary(old);
                if !own.is_index() && own.source.has_same_events(&source.index.source) {
                    let summary = own.on(&source.index.source).map_or(own.clone(), Arc::new);
                    entries.push((entry.clone(), summary.clone()));
                    let member = Member { build: entries.len() as BuildId - 1, summary, entry: entry.clone() };
                    staged.summaries.push((member, Action::Rebuild(old)));
                }
            }
            copies.extend(
                source
                    .counted_by
                    .filter(|_| staged.is_extension || source.same_index.is_none())
                    .map(|index| (sources.len(), index)),
            );
            sources.push(staged);
            topics.insert(name.clone(), topic);
        }
        let current = entries.len();
        for (source, index) in copies {
            sources[source].witnessed = Some((index, entries.len() as BuildId));
            entries.push((live.builds().catalog.builds[&index].clone(), live.builds().summary(index).clone()));
        }

        let topic_ids: Vec<_> = topics.values().map(|topic| &topic.id).collect();
        let purpose =
            format!("{} {topic_ids:?} {:?}", serde_json::to_string(order)?, live.builds().catalog.builds.keys());
        let (builds, summaries): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
        let mut catalog = engine.store.catalog();
        if catalog.staged.as_ref().is_some_and(|staged| staged.purpose == purpose && staged.builds.values().eq(&builds))
        {
            report(Report::Note("resuming an interrupted replay from its checkpoint".to_owned()));
        } else {
            catalog = engine.store.apply(Command::Stage { purpose, builds })?;
            engine.store.sweep()?;
        }
        let first = catalog.staged.iter().flat_map(|staged| staged.builds.keys()).copied().next().unwrap_or_default();
        for source in &mut sources {
            source
                .summaries
                .iter_mut()
                .map(|(member, _)| member)
                .chain([&mut source.index])
                .for_each(|member| member.build += first);
            source.witnessed.iter_mut().for_each(|(_, witness)| *witness += first);
        }
        let tasks =
            Tasks::new(engine.store.clone(), Builds::plan(catalog)?, (first..).zip(summaries).collect(), current)?;
        Ok(Staging { engine, live, order, tasks, sources, topics })
    }

    /// Returns with the live tasks paused, and the staged ones at their offsets.
    pub fn catch_up(&mut self, stop: Stop, report: &mut dyn FnMut(Report)) -> Result<Pause<'a>> {
        loop {
            let started = Instant::now();
            self.round(stop, report)?;
            if started.elapsed() < SHORT_ROUND {
                break;
            }
        }
        let pause = self.engine.pause()?;
        self.round(stop, report)?;
        Ok(pause)
    }

    /// Reads up to where the live tasks are now.
    fn round(&mut self, stop: Stop, report: &mut dyn FnMut(Report)) -> Result<()> {
        let ends = self.ends()?;
        loop {
            let mut tick = || {
                let (done, total) = self.tasks.progress(&ends, true);
                self.engine.metrics.replayed(done, total);
                report(Report::Progress { done, total });
            };
            Drive::new(self.engine, &self.tasks, Some(&ends), true, stop).run(&mut tick)?;
            ensure!(!stop(), "the replay was interrupted. Nothing has changed, and the same command resumes it");
            let stalled: Vec<_> =
                self.tasks.all().into_iter().filter(|(_, task)| task.lock().stalled.is_some()).collect();
            if stalled.is_empty() {
                return self.tasks.checkpoint(true);
            }
            for ((name, partition), task) in stalled {
                let (topic, mut task) = (self.engine.log.existing(&name)?, task.lock());
                let Some(gap) = task.gap(&topic) else {
                    bail!("{name}/{partition} could not be read for a while; run the replay again")
                };
                let start = topic.partitions.get(partition as usize).map_or(0, |offsets| offsets.start);
                ensure!(task.is_of(&topic) && task.next_offset() < start, "the replay cannot go on: {gap}");
                // Retention has overtaken the replay. A witness will tell which times that touches.
                if self.live.get(&name, partition).is_some() {
                    task.reach(start.min(ends[&(name, partition)]));
                    task.stalled = None;
                } else {
                    task.accept_gap(&gap, &topic);
                }
            }
        }
    }

    /// Also opens a staged task for each partition that has none yet.
    fn ends(&self) -> Result<Ends> {
        let mut ends = Ends::new();
        for (name, topic) in &self.topics {
            let sources = || self.sources.iter().filter(|source| source.index.summary.source.topic == *name);
            let partitions =
                self.live.partitions(name).into_iter().max().map_or(topic.partitions.len() as i32, |last| last + 1);
            for partition in 0..partitions {
                let held = topic.partitions.get(partition as usize).cloned();
                let live = self.live.get(name, partition);
                let live = live.as_ref().map(|task| task.lock());
                let (mut first_offsets, mut end) = (BTreeMap::new(), 0);
                for source in sources() {
                    let offsets = source.offsets(held.clone().unwrap_or(0..0), live.as_deref(), self.live)?;
                    first_offsets.extend(source.witnessed.map(|(_, witness)| (witness, offsets.start)));
                    let start = source
                        .first_offsets
                        .get(partition as usize)
                        .map_or(offsets.start, |&first| first.min(offsets.start));
                    first_offsets.extend(source.members().map(|member| (member.build, start)));
                    end = end.max(offsets.end);
                }
                let known_end = held.map_or(0, |offsets| offsets.end);
                let mut ledger = Ledger { topic_id: topic.id.clone(), known_end, ..Ledger::default() };
                if let (Some(live), Some((index, _))) = (&live, sources().find_map(|source| source.witnessed)) {
                    ledger = Ledger { tally: Tally::default(), ..live.ledger(index).clone() };
                }
                let task = self.tasks.open(name, partition, &|build| first_offsets[&build], &ledger)?;
                if let Some(live) = &live {
                    sources().for_each(|source| source.skip_expired_levels(&mut task.lock(), live));
                }
                ends.insert((name.clone(), partition), end);
            }
        }
        Ok(ends)
    }

    pub fn loss(&self, source: &StagedSource) -> Result<Loss> {
        let Some((index, witness)) = source.witnessed else {
            return Ok(Loss::new(if self.order.from.is_some() { source.times.start } else { Micros::MIN }));
        };
        let (topic, counted) = (&source.index.summary.source.topic, &self.live.builds().catalog.builds[&index]);
        let mut loss = Loss::new(if source.same_index.is_some() { counted.seam } else { Micros::MIN });
        loss.doubtful_until = counted.doubtful_until;
        for (partition, live) in self.live.of_topic(topic) {
            let Some(staged) = self.tasks.get(topic, partition) else { continue };
            let (live, staged) = (live.lock(), staged.lock());
            let (index, witness) = (live.fold(index), staged.fold(witness));
            let is_read_in_part = !source.is_extension && source.times != EVENT_TIMES;
            let times = if is_read_in_part && source.same_index.is_some() { source.times.clone() } else { EVENT_TIMES };
            let mut lost = loss::counted(index, witness, &times, &self.live.store)?;
            lost.extend(counted.holes.iter().cloned());
            if source.same_index.is_none() {
                // The lost records' new times are unknown. They are taken to reach as far beyond the
                // first record that is left as their old times do.
                let past = lost.iter().filter(|times| times.start <= time::now());
                let old_seam = past.map(|times| times.end).fold(counted.seam, Micros::max);
                let has_lost =
                    old_seam > Micros::MIN || witness.progress().first_offset > index.progress().first_offset;
                let disorder = witness.progress().first_time.map_or(0, |first| old_seam.saturating_sub(first).max(0));
                let new_seam = staged
                    .fold(source.index.build)
                    .progress()
                    .first_time
                    .map_or(old_seam, |first| first + disorder.max(time::SECOND));
                lost = Vec::from_iter((has_lost && new_seam > Micros::MIN).then_some(Micros::MIN..new_seam));
                if has_lost {
                    loss.doubtful_until = time::now().max(new_seam);
                }
            }
            loss.add(partition, lost);
            if is_read_in_part && staged.fold(source.index.build).progress().oldest < source.times.start {
                loss.add(partition, vec![Micros::MIN..source.times.start; 1]);
            }
            loss.exclude(partition, Micros::MIN..counted.seam);
            loss.exclude(partition, source.times.end..Micros::MAX);
        }
        Ok(loss)
    }

    /// Passes on what the catalog does not hold: where the `finished` builds' history begins, and
    /// newly found rejects to an index that stays.
    pub fn hand_over(&self, live: &Tasks, finished: &BTreeMap<BuildId, Build>) -> Result<()> {
        for source in self.sources.iter().filter(|source| !source.is_extension && !self.order.verify) {
            let (Some(index), topic) = (source.same_index, &source.index.summary.source.topic) else { continue };
            for (partition, live) in live.of_topic(topic) {
                let Some(staged) = self.tasks.get(topic, partition) else { continue };
                let (mut live, mut staged) = (live.lock(), staged.lock());
                for member in source
                    .members()
                    .filter(|member| finished.get(&member.build).is_some_and(|build| build.seam == Micros::MIN))
                {
                    staged.fold_mut(member.build).begin_like(live.fold(index).progress());
                }
                if let (Some(found), Some(account), None) =
                    (staged.fold(source.index.build).account(), live.fold_mut(index).account_mut(), &self.order.branch)
                {
                    account.add_rejects(found.rejects(&self.tasks.store)?, &self.tasks.store)?;
                }
            }
        }
        self.tasks.checkpoint(true).and_then(|()| live.checkpoint(false))
    }

    /// Of all that it read, before an interruption too.
    pub fn tally(&self) -> Tally {
        let mut tally = Tally::default();
        for source in &self.sources {
            self.tasks
                .of_topic(&source.index.summary.source.topic)
                .iter()
                .for_each(|(_, task)| tally += task.lock().ledger(source.index.build).tally);
        }
        tally
    }
}

impl StagedSource {
    fn new(
        engine: &Engine,
        live: &Tasks,
        plan: &SourcePlan,
        topic: &Topic,
        order: &Replay,
        member: &mut dyn FnMut(&Arc<Summary>) -> Member,
    ) -> Result<StagedSource> {
        let source = &plan.index.source;
        let bound =
            |text: &Option<String>, otherwise| text.as_deref().map_or(Ok(otherwise), |text| parse_time(text, source));
        let times = bound(&order.from, EVENT_TIMES.start)?..bound(&order.to, EVENT_TIMES.end)?;
        ensure!(!times.is_empty(), "--from must be earlier than --to");
        let built = plan.summaries.iter().filter(|(_, action)| !matches!(action, Action::Keep(_)));
        let has_every_summary = built.clone().count() == plan.summaries.len();

        let reaches_before_history = |index| {
            live.of_topic(&source.topic).iter().any(|(partition, task)| {
                let (task, held) = (task.lock(), topic.partitions.get(*partition as usize));
                let progress = task.fold(index).progress();
                held.is_some_and(|held| held.start < progress.first_offset)
                    && progress.first_time.is_none_or(|first| times.start < first)
            })
        };
        let is_extension = order.from.is_some() && !order.verify && plan.same_index.is_some_and(reaches_before_history);
        ensure!(
            !is_extension || (has_every_summary && order.to.is_none() && order.branch.is_none()),
            "--from reaches before the history of {}, which can be extended only as a whole; run `rekap replay --from TIME` with no other option first",
            source.name
        );
        let first_offsets =
            if is_extension { engine.first_offsets_from(source, topic, times.start)? } else { Vec::new() };
        let index = member(plan.index);
        let summaries = built.map(|(summary, action)| (member(summary), action.clone())).collect();
        let witnessed = plan.counted_by.map(|counted| (counted, index.build));
        Ok(StagedSource {
            index,
            same_index: plan.same_index,
            witnessed,
            summaries,
            has_every_summary,
            is_extension,
            first_offsets,
            times,
        })
    }

    fn members(&self) -> impl Iterator<Item = &Member> {
        self.summaries.iter().map(|(member, _)| member).chain([&self.index])
    }

    /// The offsets to read: of those that the partition has `held`, the ones that the index names.
    fn offsets(&self, held: Range<i64>, live: Option<&Task>, tasks: &Tasks) -> Result<Range<i64>> {
        let (Some(live), Some((index, _))) = (live, self.witnessed) else { return Ok(held) };
        let index = live.fold(index);
        let next = index.progress().next_offset;
        let mut offsets = held.start.max(index.progress().first_offset).min(next)..next;
        if self.same_index.is_some() && !self.is_extension && self.times != EVENT_TIMES {
            let hours = loss::hours(index, &self.times, &tasks.store)?;
            let start = hours.iter().map(|hour| hour.offsets.start).fold(next, i64::min).max(offsets.start);
            let last = hours.iter().map(|hour| hour.offsets.end).fold(start, i64::max).min(next);
            offsets = start..if self.times.end < EVENT_TIMES.end { last } else { next };
        }
        Ok(offsets)
    }

    /// Levels that would expire before the replay ends need not be folded at all.
    fn skip_expired_levels(&self, staged: &mut Task, live: &Task) {
        let Some(index) = self.same_index else { return };
        let seen = live.fold(index).progress();
        for member in self.members() {
            staged.fold_mut(member.build).advance(seen.oldest..seen.newest.saturating_add(1), time::now());
        }
    }
}

/// New builds could never stand at the live offsets, and would hide the gap.
fn refuse_gaps(live: &Tasks, name: &str, topic: &Topic) -> Result<()> {
    for (partition, task) in live.of_topic(name) {
        let task = task.lock();
        let is_overtaken = topic.partitions.get(partition as usize).is_some_and(|held| task.next_offset() < held.start);
        if let Some(gap) =
            task.stalled.clone().or_else(|| task.gap(topic).filter(|_| is_overtaken || !task.is_of(topic)))
        {
            bail!("the live pipeline has stopped at a gap: {gap}.\n{GAP_ADVICE}");
        }
    }
    Ok(())
}
