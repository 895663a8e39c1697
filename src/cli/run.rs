//! `rekap run`.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;

use super::progress::{self, Progress};
use super::site::{Resources, Site};
use super::{Exit, pipeline_file, process};
use crate::operator::Tally;
use crate::serve;
use crate::worker::{Engine, Report, Start};

const DEFAULT_LISTEN: &str = "127.0.0.1:7420";
/// For queries that are under way when the worker stops.
const SHUTDOWN_WAIT: Duration = Duration::from_secs(5);

/// Starts a worker, which folds the pipeline's topics into its summaries
#[derive(Args)]
#[command(after_help = "Example:\n  rekap run shop.sql --brokers localhost:9092")]
pub struct Run {
    /// The pipeline file; without one, the pipeline that the data directory has
    file: Option<PathBuf>,
    /// Stop once everything that the topics hold now is committed
    #[arg(long)]
    until_end: bool,
    /// Where to serve metrics, health and queries; port 0 picks one [default: 127.0.0.1:7420, or nowhere with --until-end]
    #[arg(long, env = "REKAP_LISTEN", value_name = "ADDR")]
    listen: Option<String>,
    /// Where a pipeline's first run begins: earliest, latest, or the first event from a time on
    #[arg(long, value_name = "WHERE", default_value = "earliest", value_parser = parse_start)]
    start: Start,
    /// Go on past records that the log lost before they were read, and record the gap
    #[arg(long)]
    accept_gap: bool,
    #[command(flatten)]
    resources: Resources,
}

fn parse_start(text: &str) -> Result<Start> {
    Ok(match text {
        "earliest" => Start::Earliest,
        "latest" => Start::Latest,
        time => crate::time::TimeParser::standard(crate::time::Zone::UTC)
            .parse(time.as_bytes())
            .map(|_| Start::Time(time.to_owned()))
            .context("give earliest, latest, or a time like 2024-03-01")?,
    })
}

impl Run {
    pub fn run(self, site: &Site) -> Result<Exit> {
        let (runtime, started) = (process::catch_signals()?, Instant::now());
        let pipeline = self.file.as_deref().map(pipeline_file::read).transpose()?;
        let engine = Arc::new(site.engine(self.resources.settings(), pipeline.is_some())?);
        let address = self.listen.as_deref().or((!self.until_end).then_some(DEFAULT_LISTEN));
        let bind = |address| {
            TcpListener::bind(address)
                .with_context(|| format!("cannot listen on {address}; choose another address with --listen"))
        };
        let listener = address.map(bind).transpose()?;
        match &pipeline {
            Some(pipeline) => engine.adopt(pipeline, &self.start)?,
            None => drop(engine.store.catalog().edition(None)?),
        }
        let ends = engine.survey(self.accept_gap)?;
        if engine.gaps().is_empty() || site.directory().followed_brokers()?.is_none() {
            site.remember_log()?;
        }

        let mut announcement = None;
        if let Some(listener) = listener {
            let url = format!("http://{}", reachable(listener.local_addr()?));
            serve::start(listener, engine.clone(), Arc::new(process::is_stopping), &runtime)?;
            announcement = Some(site.directory().announce_worker(&url)?);
            tracing::info!("following {}, and listening on {url}", engine.log.name());
        }
        let tally =
            if self.until_end { until(&engine, &ends) } else { engine.run(None, &process::is_stopping, &mut |_| {}) };
        let was_stopped = process::is_stopping();
        process::stop();
        drop(announcement);
        runtime.shutdown_timeout(SHUTDOWN_WAIT);
        let closed = engine.store.close();
        let exit = progress::conclude(tally?, started.elapsed());
        closed.map(|()| if was_stopped { Exit::Done } else { exit })
    }
}

/// Folds up to `ends`, showing progress.
pub fn until(engine: &Engine, ends: &crate::worker::Ends) -> Result<Tally> {
    let (mut progress, (_, total)) = (Progress::new("reading"), engine.tasks().progress(ends, false));
    engine.run(Some(ends), &process::is_stopping, &mut |tasks| {
        progress.report(Report::Progress { done: total.saturating_sub(tasks.progress(ends, false).1), total });
    })
}

/// Where this machine's own programs find a listener on every address.
fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    address
}
