//! Being a member of the group: taking partitions, handing them over, and following the catalog.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::holdings::Phase;
use super::restore::PARTITIONS_AT_ONCE;
use super::{Cluster, Fatal, is_fatal};
use crate::log::{Place, Rebalance};
use crate::sql::STACK_BYTES;
use crate::worker::{Engine, Stop};

const POLL_WAIT: Duration = Duration::from_millis(20);
const UPKEEP_INTERVAL: Duration = Duration::from_millis(500);
/// For the last checkpoint of a partition that moves. Without it, the next owner reads more again.
const HANDOVER_WAIT: Duration = Duration::from_secs(20);

struct Member<'a> {
    engine: &'a Engine,
    cluster: &'a Cluster,
    stop: Stop<'a>,
    accepts_gaps: bool,
    is_done: AtomicBool,
    has_left: AtomicBool,
}

impl Engine {
    /// Does `work` as a worker: in a cluster, as a member that folds only the partitions that it is given.
    pub fn attend<T>(&self, accepts_gaps: bool, stop: Stop, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.is_running.store(true, Relaxed);
        // The first look at a task has to wait for it, so it is taken while none is busy.
        drop(self.everywhere(stop).own_status(false));
        let Some(cluster) = self.cluster.as_deref() else { return work() };
        let (is_done, has_left) = Default::default();
        let member = &Member { engine: self, cluster, stop, accepts_gaps, is_done, has_left };
        let (mut subscribed, mut changelogs) = (Vec::new(), BTreeMap::new());
        member.subscribe(&mut subscribed)?;
        let outcome = thread::scope(|scope| {
            let _on_any_exit =
                Finally(|| [&member.is_done, &member.has_left].iter().for_each(|flag| flag.store(true, Relaxed)));
            let restorer = member.repeat(scope, "restore", || member.take_partitions())?;
            let upkeep = member.repeat(scope, "upkeep", || member.keep_up(&mut subscribed, &mut changelogs))?;
            let wake = restorer.thread().clone();
            spawn(scope, "group", move || member.follow_group(&wake))?;
            let outcome = work();
            member.is_done.store(true, Relaxed);
            [&restorer, &upkeep].iter().for_each(|helper| helper.thread().unpark());
            let tidied = if outcome.is_ok() { cluster.tidy() } else { Ok(()) };
            let handed_over = member.hand_over(&cluster.holdings.places());
            outcome.and_then(|outcome| tidied.and(handed_over).map(|()| outcome))
        });
        cluster.group.leave(cluster.identity.instance_id.is_some() && stop());
        self.failure.lock().take().map_or(outcome, Err)
    }
}

struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0()
    }
}

fn spawn<'s>(
    scope: &'s Scope<'s, '_>,
    name: &str,
    work: impl FnOnce() + Send + 's,
) -> Result<ScopedJoinHandle<'s, ()>> {
    Ok(thread::Builder::new().name(name.to_owned()).stack_size(STACK_BYTES).spawn_scoped(scope, work)?)
}

impl Member<'_> {
    /// Does `work` now and then, and at once when the thread is woken.
    fn repeat<'s>(
        &'s self,
        scope: &'s Scope<'s, '_>,
        name: &'static str,
        mut work: impl FnMut() -> Result<()> + Send + 's,
    ) -> Result<ScopedJoinHandle<'s, ()>> {
        spawn(scope, name, move || {
            let _if_it_panics = Finally(|| self.fail_if_panicking());
            while !self.is_done.load(Relaxed) {
                match work() {
                    Ok(()) => drop(self.engine.troubles.lock().remove(name)),
                    Err(error) if is_fatal(&error) => return self.engine.fail(error),
                    Err(error) => {
                        let (mut troubles, message) = (self.engine.troubles.lock(), format!("{error:#}"));
                        if !troubles.contains_key(name) {
                            tracing::warn!("{message}");
                        }
                        troubles.entry(name).or_insert((Instant::now(), String::new())).1 = message;
                    }
                }
                thread::park_timeout(UPKEEP_INTERVAL);
            }
        })
    }

    fn fail_if_panicking(&self) {
        if thread::panicking() {
            self.engine.fail(anyhow!("this is a bug: a thread failed"));
        }
    }

    fn follow_group(&self, restorer: &thread::Thread) {
        let (_if_it_panics, cluster) = (Finally(|| self.fail_if_panicking()), self.cluster);
        let sources = |places: Vec<Place>| -> Vec<_> {
            places.iter().filter_map(|place| cluster.names.source_place(place)).collect()
        };
        while !self.has_left.load(Relaxed) {
            let polled = cluster.group.poll(POLL_WAIT, |rebalance| {
                cluster.metrics.rebalanced(&rebalance);
                match rebalance {
                    Rebalance::Assigned(places) => {
                        cluster.holdings.take(sources(places));
                        cluster.holdings.is_member.store(true, Relaxed);
                        restorer.unpark();
                    }
                    Rebalance::Revoked(places) => self.hand_over(&sources(places))?,
                    // Their tasks stay to answer queries, in case it is the brokers that are away.
                    Rebalance::Lost => {
                        tracing::warn!("the consumer group has dropped this worker, which will join it again");
                        cluster.holdings.is_member.store(false, Relaxed);
                        cluster.holdings.give_up(&cluster.holdings.places());
                    }
                }
                Ok(())
            });
            if let Err(error) = polled {
                self.engine.fail(error);
                cluster.holdings.all().values().for_each(|holding| holding.lease.end_within(Duration::ZERO));
                return;
            }
            if (self.stop)() {
                cluster.holdings.all().values().for_each(|holding| holding.lease.end_within(HANDOVER_WAIT));
            }
        }
    }

    fn subscribe(&self, subscribed: &mut Vec<String>) -> Result<()> {
        let sources = self.cluster.sources();
        if sources != *subscribed {
            self.cluster.check_topics()?;
            let changelogs: Vec<_> = sources.iter().map(|source| self.cluster.names.changelog(source)).collect();
            self.cluster.group.subscribe(&changelogs)?;
            *subscribed = sources;
        }
        Ok(())
    }

    /// `changelogs` has the number of partitions that each is known to have.
    fn keep_up(&self, subscribed: &mut Vec<String>, changelogs: &mut BTreeMap<String, i32>) -> Result<()> {
        let cluster = self.cluster;
        cluster.prepare_transactor()?;
        self.engine.follow_catalog()?;
        self.subscribe(subscribed)?;
        changelogs.retain(|source, _| subscribed.contains(source));
        for source in subscribed.iter() {
            let wanted = cluster.partitions(source)?;
            if changelogs.get(source) < Some(&wanted) {
                if (cluster.changelog(source)?.partitions.len() as i32) < wanted {
                    cluster.kafka.grow_topic(&cluster.names.changelog(source), wanted)?;
                }
                changelogs.insert(source.clone(), wanted);
            }
        }
        for slot in self.engine.tasks().all() {
            let is_stalled = slot.lock().stalled.is_some();
            cluster.holdings.update(&slot.place, &slot.lease, |holding| {
                let mark = holding.mark.as_mut().filter(|mark| mark.is_stalled != is_stalled);
                if let (Some(mark), Phase::Claimed) = (mark, holding.phase) {
                    (mark.is_stalled, holding.phase) = (is_stalled, Phase::Restored);
                }
            });
        }
        if cluster.needs_tidying.swap(false, Relaxed) {
            cluster.tidy().inspect_err(|_| cluster.needs_tidying.store(true, Relaxed))?;
        }
        Ok(())
    }

    fn take_partitions(&self) -> Result<()> {
        let (engine, cluster) = (self.engine, self.cluster);
        if !cluster.holdings.may_claim() {
            return Ok(());
        }
        cluster.holdings.renew();
        let leases = cluster.holdings.in_phase(|phase| phase == Phase::Restoring);
        engine.close_lapsed_tasks();
        for leases in leases.chunk_by(|a, b| a.0.0 == b.0.0).flat_map(|of_topic| of_topic.chunks(PARTITIONS_AT_ONCE)) {
            let (source, started) = (&leases[0].0.0, Instant::now());
            let partitions: Vec<_> = leases.iter().map(|((_, partition), _)| *partition).collect();
            let is_wanted = |partition| {
                !self.is_done.load(Relaxed)
                    && leases.iter().any(|(place, lease)| place.1 == partition && lease.is_valid())
            };
            cluster.restore(source, &cluster.fence_former_owners(source, &partitions)?, &is_wanted)?;
            // The last owner may have known a later catalog.
            engine.follow_catalog()?;
            let topic = engine.log.describe(source)?;

            let (_changing, mut taken) = (engine.changing.lock(), Vec::new());
            let tasks = engine.tasks();
            for (place, lease) in leases.iter().filter(|(place, _)| is_wanted(place.1)) {
                let has_history = cluster.store.stamp(place)?.is_some_and(|stamp| stamp.next_offset > 0);
                let opened = tasks.take_over(place, lease, topic.as_ref(), has_history, self.accepts_gaps);
                let mark = opened.map_err(|error| anyhow!(Fatal(format!("{error:#}"))))?;
                cluster.holdings.update(place, lease, |holding| holding.mark = holding.mark.take().or(mark));
                cluster.holdings.advance(place, lease, Phase::Restored);
                taken.push(place.1);
            }
            tracing::info!("took over {source} {taken:?} in {:.1} s", started.elapsed().as_secs_f64());
            cluster.needs_tidying.store(true, Relaxed);
            cluster.announce(Phase::Restored)?;
        }
        cluster.announce(Phase::Restored)
    }

    fn hand_over(&self, places: &[Place]) -> Result<()> {
        let (engine, cluster) = (self.engine, self.cluster);
        for (_, holding) in cluster.holdings.all().iter_mut().filter(|(place, _)| places.contains(place)) {
            holding.lease.end_within(if holding.phase == Phase::Restoring { Duration::ZERO } else { HANDOVER_WAIT });
            holding.phase = Phase::Leaving;
        }
        // A replay's step sees that, commits what it has, and ends.
        drop(engine.stepping.try_lock_for(HANDOVER_WAIT));
        let (_changing, tasks) = (engine.changing.lock(), engine.tasks());
        let slots: Vec<_> = tasks.all().into_iter().filter(|slot| places.contains(&slot.place)).collect();
        let committed = tasks.commit(&slots, true);
        cluster.announce(Phase::Leaving).unwrap_or_else(|error| tracing::debug!("{error:#}"));
        cluster.holdings.give_up(places);
        tasks.close_lapsed();
        committed.map(drop)
    }
}
