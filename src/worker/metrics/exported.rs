//! The pipeline's own metrics. Their queries run beside the scrapes, so that a scrape never waits for one.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use datafusion::arrow::array::{Array, RecordBatch};
use parking_lot::Mutex;

use super::scrape::Gauges;
use crate::format::output::texts;
use crate::pipeline::{Metric, Pipeline};
use crate::query::{Options, PartitionStatus};
use crate::sql::syntax;
use crate::summary::values;
use crate::worker::status::{Look, Sight};
use crate::worker::{Engine, Stop};

const REFRESH_INTERVAL: Duration = Duration::from_secs(5);
/// A slow query waits this many times its own duration, so that it takes at most 2% of one core.
const REST_FACTOR: u32 = 50;
const MAX_REST: Duration = Duration::from_secs(120);
/// An answer this old counts as a failure, however it came about.
const MAX_AGE: Duration = Duration::from_secs(300);
/// Further behind than this, an answer would show as a dip that never happened.
const MAX_LAG_SECONDS: f64 = 30.0;
const TICK: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Exported(Mutex<BTreeMap<String, Evaluation>>);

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
    pub fn export_metrics(&self, stop: Stop) {
        while !stop() && !self.is_ready() {
            std::thread::sleep(TICK);
        }
        // The backlog that a worker starts with is no failure, unless it lasts.
        let started = Instant::now();
        let is_catching_up = || {
            let age = started.elapsed().as_secs_f64();
            let has_backlog =
                |at: &PartitionStatus| at.lag_records > 0 && at.lag_seconds >= Some(age) && at.stalled.is_none();
            let status = self.everywhere(stop).own_status(false);
            age < MAX_LAG_SECONDS && status.is_ok_and(|own| own.partitions.iter().any(has_backlog))
        };
        while !stop() && is_catching_up() {
            std::thread::sleep(TICK);
        }
        while !stop() {
            while self.refresh_a_metric(stop) && !stop() {}
            std::thread::sleep(TICK);
        }
    }

    /// Whether one was due.
    fn refresh_a_metric(&self, stop: Stop) -> bool {
        let (tasks, exported) = (self.tasks(), &self.metrics.exported.0);
        let Ok(view) = tasks.builds.view(None) else { return false };
        let pipeline = view.pipeline;
        // In a cluster it is the worker with the first partition that exports them, for all.
        let is_exporter = tasks.get(&(pipeline.sources[0].topic.clone(), 0)).is_some_and(|slot| slot.lease.is_valid());
        exported.lock().retain(|_, evaluation| is_exporter && evaluation.sql == pipeline.sql);
        if !is_exporter {
            return false;
        }
        let last = |metric: &Metric| exported.lock().get(&metric.name).map(|last| last.at + last.rest);
        let due = pipeline.metrics.iter().filter(|metric| last(metric).is_none_or(|due| due <= Instant::now()));
        let Some(metric) = due.min_by_key(|metric| last(metric)) else { return false };

        let at = Instant::now();
        let mut took = Duration::ZERO;
        let answer = self.settled(stop, |all| {
            let started = Instant::now();
            check_freshness(metric, pipeline, &all.ask(all.tasks.all_places()?, &Look { with_details: false })?)?;
            let answer =
                all.query(&metric.query.to_string(), Options::without_log(None), self.allowance(&Default::default()));
            took = started.elapsed();
            answer
        });
        let series = answer.and_then(|answer| Series::of(&answer.rows, metric)).map_err(|error| format!("{error:#}"));
        let mut exported = exported.lock();
        if let Err(error) = &series
            && exported.get(&metric.name).is_none_or(|last| last.series.is_ok())
        {
            tracing::warn!("the metric {} fails: {error}", metric.name);
        }
        let rest = (took * REST_FACTOR).clamp(REFRESH_INTERVAL, MAX_REST);
        exported.insert(metric.name.clone(), Evaluation { sql: pipeline.sql.clone(), at, rest, series });
        true
    }
}

fn check_freshness(metric: &Metric, pipeline: &Pipeline, sights: &[Sight]) -> Result<()> {
    for source in syntax::table_names(&metric.query).iter().filter_map(|name| pipeline.source(name)) {
        ensure!(
            sights.iter().all(|sight| sight.log_error.is_none()),
            "the log cannot be reached, so its values would be stale"
        );
        for partition in
            sights.iter().flat_map(|sight| &sight.partitions).filter(|partition| partition.topic == source.topic)
        {
            let is_fresh = partition.stalled.is_none() && partition.lag_seconds <= Some(MAX_LAG_SECONDS);
            ensure!(
                is_fresh,
                "{}/{} has stopped or lags, so its values would be stale",
                source.topic,
                partition.partition
            );
        }
    }
    Ok(())
}

impl Series {
    fn of(rows: &RecordBatch, metric: &Metric) -> Result<Series> {
        let (count, fields) = (rows.num_rows(), rows.schema_ref().fields());
        ensure!(count <= metric.max_series, "it has {count} series, and max_series is {}", metric.max_series);
        Metric::check_columns(fields.iter().map(|field| (field.name().clone(), field.data_type())))?;
        let mut labels = rows.clone();
        let column = labels.remove_column(rows.schema_ref().index_of(Metric::VALUE)?);
        let (numbers, texts, mut values) = (values::floats(&column)?, texts(&labels)?, BTreeMap::new());
        for row in (0..count).filter(|&row| column.is_valid(row)) {
            let key =
                texts.iter().map(|texts| if texts.is_valid(row) { texts.value(row).to_owned() } else { String::new() });
            let key: Vec<_> = key.collect();
            ensure!(!values.contains_key(&key), "two rows have the labels {key:?}, counting NULL as the empty text");
            values.insert(key, numbers[row]);
        }
        Ok(Series { labels: labels.schema_ref().fields().iter().map(|field| field.name().clone()).collect(), values })
    }
}

impl Exported {
    pub(super) fn failures(&self) -> Vec<String> {
        let failure = |(name, last): (&String, &Evaluation)| {
            Some(format!("the metric {name} fails: {}", last.series.as_ref().err()?))
        };
        self.0.lock().iter().filter_map(failure).collect()
    }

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
