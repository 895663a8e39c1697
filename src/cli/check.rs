//! `rekap check`.

use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;

use super::site::Site;
use super::{Exit, pipeline_file, print_lines};
use crate::pipeline::Summary;
use crate::time::{DAY, Micros};
use crate::worker::Order;

/// A cell's key and envelope, and a guess at each dimension's value.
const CELL_BYTES: u64 = 12;
const DIMENSION_BYTES: u64 = 10;

/// Reports a pipeline file's problems; or says what a replay of it would do, and how large its state gets
#[derive(Args)]
#[command(after_help = "Example:\n  rekap check shop.sql")]
pub struct Check {
    file: PathBuf,
}

impl Check {
    pub fn run(self, site: &Site) -> Result<Exit> {
        let pipeline = pipeline_file::read(&self.file)?;
        let mut lines = vec![format!("{} is valid", self.file.display())];
        if site.worker()?.is_some() || site.pipeline().is_some() || site.stopped_state()?.is_some() {
            lines.extend(site.quick_order(&Order::Check { sql: pipeline.sql.clone() })?.lines);
        } else {
            lines.extend(
                pipeline.summaries.iter().map(|summary| format!("{}: new; built by the first run", summary.name)),
            );
        }
        lines.extend(pipeline.summaries.iter().map(|summary| projected_size(summary)));
        print_lines(&lines)
    }
}

fn projected_size(summary: &Summary) -> String {
    let key_bytes = CELL_BYTES + DIMENSION_BYTES * summary.dimensions.len() as u64;
    let measures = || summary.measures.iter().map(|measure| measure.kind.stored_bytes());
    let cell_bytes = [
        key_bytes + measures().map(|bytes| *bytes.start()).sum::<u64>(),
        key_bytes + measures().map(|bytes| *bytes.end()).sum::<u64>(),
    ];
    let size = |buckets: Micros| {
        let [least, most] = cell_bytes.map(|bytes| ByteSize(bytes.saturating_mul(buckets as u64)));
        format!("{least} to {most}")
    };
    let levels = summary.tilt.levels().iter();
    let kept: Micros = levels.clone().filter_map(|level| Some(level.keep?.longest() / level.width.longest() + 1)).sum();
    let yearly: Micros =
        levels.filter(|level| level.keep.is_none()).map(|level| (366 * DAY / level.width.longest()).max(1)).sum();
    let parts = [(kept > 0).then(|| size(kept)), (yearly > 0).then(|| format!("{} a year", size(yearly)))];
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    format!(
        "{}: a group with events in every bucket takes {} in each partition, before compression",
        summary.name,
        parts.join(" plus ")
    )
}
