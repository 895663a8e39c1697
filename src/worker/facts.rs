//! What queries and orders need to know of each partition.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::errand::{Call, Errand, Everywhere, Unsettled, in_order};
use crate::operator::{Progress, Reject};
use crate::query::{self, Builds, CellSource, Partial, Reading, Recipe, Status, Uncovered};
use crate::sql::QueryMemory;
use crate::store::BuildId;
use crate::time::Micros;

#[derive(Serialize, Deserialize)]
pub(super) struct Partials(Recipe);

impl Errand for Partials {
    const NAME: &str = "partials";
    type Reply = Vec<(i32, Result<Partial, Uncovered>)>;

    fn run(&self, call: Call) -> Result<Self::Reply> {
        let memory = call.engine.query_memory.share();
        self.0.follow(&call.tasks.builds, |reading| partials(&call, reading, &memory))
    }
}

fn partials(call: &Call, reading: &Reading, memory: &QueryMemory) -> Result<<Partials as Errand>::Reply> {
    let tasks = call.tasks;
    let partial = |place: &crate::log::Place| {
        let partial = tasks.read(place, |slot| {
            ensure!(!slot.is_in_arrears(), Unsettled(format!("{}/{} is catching up", place.0, place.1)));
            query::partial(slot, &tasks.store, reading, memory)
        });
        Ok((place.1, partial?))
    };
    query::in_parallel(call.places, partial).into_iter().collect()
}

/// Of an index.
#[derive(Serialize, Deserialize)]
pub(super) struct Rejects(BuildId);

impl Errand for Rejects {
    const NAME: &str = "rejects";
    type Reply = Vec<(i32, Vec<Reject>)>;

    fn run(&self, call: Call) -> Result<Self::Reply> {
        call.each(|slot| {
            slot.lock().fold(self.0).account().map_or(Ok(Vec::new()), |own| own.rejects(&call.tasks.store))
        })
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Progresses(BuildId);

impl Errand for Progresses {
    const NAME: &str = "progress";
    type Reply = Vec<(i32, Progress)>;

    fn run(&self, call: Call) -> Result<Self::Reply> {
        call.each(|slot| Ok(slot.lock().fold(self.0).progress().clone()))
    }
}

impl Everywhere<'_> {
    pub fn topic_of(&self, build: BuildId) -> &str {
        &self.tasks.builds.catalog.builds[&build].topic
    }

    /// By partition.
    pub fn progress_of(&self, build: BuildId) -> Result<Vec<Progress>> {
        self.ask_each(self.topic_of(build), &Progresses(build))
    }

    /// The first boundary of the build's coarsest level from which every partition holds it whole.
    pub fn held_from(&self, build: BuildId) -> Result<Micros> {
        let horizon = |own: Progress| own.horizons.last().copied().filter(|horizon| *horizon > own.oldest);
        let (builds, horizons) = (&self.tasks.builds, self.progress_of(build)?.into_iter().filter_map(horizon));
        Ok(horizons.fold(builds.summary(build).first_whole_bucket(builds.catalog.builds[&build].seam), Micros::max))
    }
}

impl CellSource for Everywhere<'_> {
    fn builds(&self) -> &Builds {
        &self.tasks.builds
    }

    fn partials(
        &self,
        reading: &Reading,
        recipe: Recipe,
        memory: &QueryMemory,
    ) -> Result<Vec<Result<Partial, Uncovered>>> {
        let places = self.tasks.places(self.topic_of(reading.build))?;
        let mut own_bytes = 0;
        let here = |call: Call| partials(&call, reading, memory).inspect(|own| own_bytes = bytes_of(own));
        let replies = self.ask_with(places, &Partials(recipe), &mut drop, here)?;
        memory.take(replies.iter().map(|reply| bytes_of(reply)).sum::<usize>() - own_bytes)?;
        Ok(in_order(replies))
    }

    fn rejects(&self, index: BuildId) -> Result<Vec<Vec<Reject>>> {
        self.ask_each(self.topic_of(index), &Rejects(index))
    }

    fn status(&self) -> Result<Status> {
        self.whole_status()
    }

    fn log_error(&self) -> Option<String> {
        let is_dropped = self.tasks.all().iter().any(|slot| !slot.lease.is_valid());
        self.tasks.log_error().or(is_dropped.then(|| "this worker has lost touch with its consumer group".to_owned()))
    }
}

fn bytes_of(partials: &[(i32, Result<Partial, Uncovered>)]) -> usize {
    let columns = partials.iter().flat_map(|(_, partial)| partial).flat_map(|partial| partial.rows.columns());
    columns.map(|column| column.to_data().get_slice_memory_size().unwrap_or(0)).sum()
}
