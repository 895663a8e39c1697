//! Running a plan within its allowance.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::common::exec_err;
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::physical_plan::ExecutionPlan;
use futures::{StreamExt, TryStreamExt};

use super::Allowance;

const MAX_ANSWER_BYTES: usize = 64 << 20;
const WATCH_INTERVAL: Duration = Duration::from_millis(20);

/// One that keeps to `allowance`, and has no disk.
pub fn runtime(allowance: Arc<Allowance>) -> Result<Arc<RuntimeEnv>> {
    let no_disk = DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled);
    RuntimeEnvBuilder::new().with_memory_pool(allowance).with_disk_manager_builder(no_disk).build_arc()
}

/// Runs the plan that `planning` makes. It blocks, on a runtime of one thread, so that a plan's branches
/// always interleave alike.
pub fn collect(
    planning: impl Future<Output = Result<Arc<dyn ExecutionPlan>>>,
    context: Arc<TaskContext>,
    allowance: &Allowance,
) -> Result<RecordBatch> {
    let run = async {
        let (plan, mut batches, mut bytes) = (planning.await?, Vec::new(), 0);
        let partitions = 0..plan.properties().partitioning.partition_count();
        let streams =
            partitions.map(|partition| plan.execute(partition, context.clone())).collect::<Result<Vec<_>>>()?;
        let mut stream = futures::stream::iter(streams).flatten();
        while let Some(batch) = stream.try_next().await? {
            let sizes = batch.columns().iter().map(|column| column.to_data().get_slice_memory_size());
            let size = sizes.sum::<Result<usize, _>>()? + batch.num_rows();
            bytes += size;
            if bytes > MAX_ANSWER_BYTES && allowance.limit_bytes < usize::MAX {
                return exec_err!("the answer is larger than a worker's limit of 64 MiB; ask for fewer rows at a time");
            }
            // Once here, and once when the batches are joined.
            allowance.take(2 * size)?;
            batches.push(batch);
        }
        Ok(concat_batches(&plan.schema(), &batches)?)
    };
    let watch = async {
        while allowance.check().is_ok() {
            tokio::time::sleep(WATCH_INTERVAL).await;
        }
        exec_err!("the query was ended")
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().event_interval(1).build()?;
    let rows = runtime.block_on(async {
        tokio::select! { biased; ended = watch => ended, rows = run => rows }
    });
    allowance.check().and(rows)
}
