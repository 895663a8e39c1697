//! The pipeline's own metrics. Their queries run beside the scrapes, so that a scrape never waits for one.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use datafusion::arrow::array::{Array, RecordBatch};
use parking_lot::Mutex;

use super::scrape::Gauges;
use crate::format::output::texts;
use crate::pipeline::{Metric, Pipeline};
use crate::query::{self, CellSource};
use crate::sql::QueryMemory;
use crate::summary::values;
use crate::worker::{Engine, Stop};

const REFRESH_INTERVAL: Duration = Duration::from_secs(5);
/// A slow query waits this many times its own duration, so that it takes at most 2% of one core.
const REST_FACTOR: u32 = 50;
const MAX_REST: Duration = Duration::from_secs(120);
/// An answer this old counts as a failure, however it came about.
const MAX_AGE: Duration = Duration::from_secs(300);
const TICK: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Exported(Mutex<HashMap<String, Evaluation>>);

struct Evaluation {
    /// It no longer counts once an edit has changed the query.
    sql: String,
    at: Instant,
    rest: Duration,
    series: Result<Series, String>,
}

struct Series {
    labels: Vec<String>,
    values: BTreeMap<Vec<String>, f64>,
}

impl Engine {
    /// Keeps the pipeline's metrics fresh until `stop`.
    pub fn export_metrics(&self, memory: &QueryMemory, stop: Stop) {
        while !stop() {
            while self.refresh_a_metric(memory) && !stop() {}
            std::thread::sleep(TICK);
        }
    }

    /// Whether one was due.
    fn refresh_a_metric(&self, memory: &QueryMemory) -> bool {
        let (tasks, exported) = (self.live.read(), &self.metrics.exported.0);
        let Ok(view) = tasks.builds().view(None) else { return false };
        let pipeline = view.pipeline;
        exported.lock().retain(|_, evaluation| evaluation.sql == pipeline.sql);
        let last = |metric: &Metric| exported.lock().get(&metric.name).map(|last| last.at + last.rest);
        let due = pipeline.metrics.iter().filter(|metric| last(metric).is_none_or(|due| due <= Instant::now()));
        let Some(metric) = due.min_by_key(|metric| last(metric)) else { return false };

        let at = Instant::now();
        let answer = query::answer((*metric.query).clone(), None, &**tasks, memory.share());
        let series = answer.and_then(|answer| Series::of(&answer.rows, metric)).map_err(|error| format!("{error:#}"));
        let mut exported = exported.lock();
        if let Err(error) = &series
            && exported.get(&metric.name).is_none_or(|last| last.series.is_ok())
        {
            tracing::warn!("the metric {} fails: {error}", metric.name);
        }
        let rest = (at.elapsed() * REST_FACTOR).clamp(REFRESH_INTERVAL, MAX_REST);
        exported.insert(metric.name.clone(), Evaluation { sql: pipeline.sql.clone(), at, rest, series });
        true
    }
}

impl Series {
    fn of(rows: &RecordBatch, metric: &Metric) -> Result<Series> {
        let (count, fields) = (rows.num_rows(), rows.schema_ref().fields());
        ensure!(count <= metric.max_series, "it has {count} series, and max_series is {}", metric.max_series);
        Metric::check_columns(
            &fields.iter().map(|field| (field.name().clone(), field.data_type().is_numeric())).collect::<Vec<_>>(),
        )?;
        let mut labels = rows.clone();
        let column = labels.remove_column(rows.schema_ref().index_of(Metric::VALUE)?);
        let (numbers, texts, mut values) = (values::floats(&column)?, texts(&labels)?, BTreeMap::new());
        for row in (0..count).filter(|&row| column.is_valid(row)) {
            let key =
                texts.iter().map(|texts| if texts.is_valid(row) { texts.value(row).to_owned() } else { String::new() });
            ensure!(values.insert(key.collect(), numbers[row]).is_none(), "two rows have the same labels");
        }
        Ok(Series { labels: labels.schema_ref().fields().iter().map(|field| field.name().clone()).collect(), values })
    }
}

impl Exported {
    pub(super) fn add_to(&self, gauges: &Gauges, pipeline: &Pipeline) -> Result<()> {
        let (evaluations, mut failed, mut ages) = (self.0.lock(), Vec::new(), Vec::new());
        for (name, evaluation) in evaluations.iter().filter(|(_, evaluation)| evaluation.sql == pipeline.sql) {
            let series = evaluation.series.as_ref().ok().filter(|_| evaluation.at.elapsed() < MAX_AGE);
            if let Some(Series { labels, values }) = series {
                let labels: Vec<_> = labels.iter().map(String::as_str).collect();
                gauges.add(
                    name,
                    "Defined by the pipeline file.",
                    &labels,
                    values.iter().map(|(key, value)| (key, *value)),
                )?;
            }
            failed.push(([name.clone()], f64::from(series.is_none())));
            ages.push(([name.clone()], evaluation.at.elapsed().as_secs_f64()));
        }
        gauges.add(
            "rekap_metric_failed",
            "1 if a pipeline's metric has no series because its query failed.",
            &["metric"],
            failed,
        )?;
        gauges.add("rekap_metric_age_seconds", "Since a pipeline's metric was last evaluated.", &["metric"], ages)
    }
}
