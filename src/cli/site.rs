//! Where a command finds its state, its log and its worker.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use clap::Args;

use super::process;
use crate::log::{EmbeddedLog, KafkaLog, Log};
use crate::query::Answer;
use crate::serve::Client;
use crate::sql::QueryMemory;
use crate::store::{Catalog, Directory, Store};
use crate::worker::{Budget, Engine, Order, Outcome, Overview, Question, Report, Settings, Tasks};

const MIN_MEMORY: ByteSize = ByteSize::mib(16);
/// How long a query of stopped state waits to hear how far the log has come.
const LOG_WAIT: Duration = Duration::from_secs(1);

#[derive(Args, Clone)]
pub struct Site {
    /// Where the state is kept, and the embedded log [default: rekap-data]
    #[arg(long, global = true, env = "REKAP_DATA_DIR", value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// Kafka's brokers, as host:port,…; without any, those that the directory follows, or else the embedded log
    #[arg(long, global = true, env = "REKAP_BROKERS")]
    pub brokers: Option<String>,
    /// A librdkafka setting; the variable holds one a line
    #[arg(short = 'X', global = true, env = "REKAP_KAFKA_SETTINGS", hide_env_values = true, value_name = "KEY=VALUE")]
    kafka_settings: Vec<String>,
    /// A file of librdkafka settings, one key=value a line
    #[arg(long, global = true, env = "REKAP_KAFKA_CONFIG", value_name = "FILE")]
    kafka_config: Option<PathBuf>,
    /// The worker to ask, if not the one in the data directory
    #[arg(long, global = true, env = "REKAP_URL")]
    pub url: Option<String>,
}

/// What a worker or a replay may use. A replay that a running worker does uses the worker's.
#[derive(Args, Clone)]
pub struct Resources {
    /// How many threads fold records [default: one for each core]
    #[arg(long, env = "REKAP_THREADS", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// The memory budget
    #[arg(long, env = "REKAP_MEMORY", value_name = "SIZE", default_value = "1GiB", value_parser = parse_memory)]
    memory: Budget,
    /// How often unsaved cells are committed
    #[arg(long, env = "REKAP_CHECKPOINT_INTERVAL", value_name = "TIME", default_value = "30s", value_parser = humantime::parse_duration)]
    checkpoint_interval: Duration,
}

fn parse_memory(text: &str) -> Result<Budget> {
    let size: ByteSize = text.parse().map_err(|_| anyhow!("write a size like 512MiB or 2GiB"))?;
    ensure!(size >= ByteSize::mb(16), "at least {MIN_MEMORY} is needed");
    Ok(Budget(size.as_u64() as usize))
}

impl Resources {
    pub fn settings(&self) -> Settings {
        let threads = self.threads.map_or(Settings::default().threads, usize::from);
        Settings { threads, budget: self.memory, checkpoint_interval: self.checkpoint_interval }
    }
}

impl Site {
    pub fn directory(&self) -> Directory {
        Directory::new(self.data_dir.clone().unwrap_or_else(|| "rekap-data".into()))
    }

    pub fn worker(&self) -> Option<Client> {
        self.url.clone().or_else(|| self.directory().worker_url()).map(|url| Client::new(&url))
    }

    /// Those of the file first, so that `-X` wins.
    fn kafka_settings(&self) -> Result<Vec<(String, String)>> {
        let read =
            |path: &PathBuf| std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()));
        let file = self.kafka_config.as_ref().map(read).transpose()?.unwrap_or_default();
        let lines = file
            .trim_start_matches('\u{feff}')
            .lines()
            .chain(self.kafka_settings.iter().flat_map(|given| given.lines()))
            .map(str::trim);
        // The line is not shown, since it may be a secret.
        let split = |line: &str| {
            line.split_once('=')
                .map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned()))
                .context("a Kafka setting is not written as key=value")
        };
        lines.filter(|line| !line.is_empty() && !line.starts_with(['#', '!'])).map(split).collect()
    }

    /// Empty for the embedded log.
    fn brokers(&self) -> Result<String> {
        let in_settings =
            self.kafka_settings()?.into_iter().rfind(|(key, _)| key == "bootstrap.servers").map(|(_, brokers)| brokers);
        match self.brokers.clone().or(in_settings) {
            Some(given) => Ok(given),
            None => Ok(self.directory().followed_brokers()?.unwrap_or_default()),
        }
    }

    pub fn log(&self) -> Result<Arc<dyn Log>> {
        Ok(match self.brokers()?.as_str() {
            "" => Arc::new(EmbeddedLog::new(self.directory().embedded_log())),
            brokers => Arc::new(KafkaLog::new(brokers, self.kafka_settings()?)?),
        })
    }

    /// The log, which must be of the kind that the state was built from.
    fn followed_log(&self) -> Result<Arc<dyn Log>> {
        let (directory, brokers) = (self.directory(), self.brokers()?);
        if let Some(followed) =
            directory.followed_brokers()?.filter(|followed| followed.is_empty() != brokers.is_empty())
        {
            let (log, advice) = if followed.is_empty() {
                ("its embedded log", "leave out --brokers")
            } else {
                ("Kafka", "give its --brokers")
            };
            anyhow::bail!("{} follows {log}; {advice}, or give another --data-dir", directory.path().display());
        }
        self.log()
    }

    pub fn remember_log(&self) -> Result<()> {
        self.directory().follow(&self.brokers()?)
    }

    /// Locks the data directory. Only with `may_create` need there be no pipeline in it yet.
    pub fn engine(&self, settings: Settings, may_create: bool) -> Result<Engine> {
        if !may_create && !self.directory().has_state()? {
            return Err(self.no_pipeline());
        }
        let log = self.followed_log()?;
        Engine::new(Store::open(&self.directory(), settings.budget.store())?, log, settings)
    }

    fn no_pipeline(&self) -> anyhow::Error {
        let error = Catalog::default().edition(None).map(|_| ()).expect_err("an empty catalog has no edition");
        error.context(self.directory().path().display().to_string())
    }

    /// The state as of its last checkpoint, if it has a pipeline.
    pub fn stopped_state(&self) -> Result<Option<Store>> {
        Ok(Store::open_to_read(&self.directory())?.filter(|store| store.catalog().live.is_some()))
    }

    /// Reads from the worker, or else from stopped state.
    fn read<T>(&self, of_worker: impl Fn(&Client) -> Result<T>, of_state: impl Fn(&Tasks) -> Result<T>) -> Result<T> {
        if let Some(worker) = self.worker() {
            // A worker that has just stopped has left its state to be read.
            let reply = of_worker(&worker);
            if reply.is_ok() || self.worker().is_some() {
                return reply;
            }
        }
        let tasks = Tasks::stored(Arc::new(self.stopped_state()?.ok_or_else(|| self.no_pipeline())?))?;
        let log_error = self.compare_with_log(&tasks).err();
        *tasks.log_error.lock() = log_error.map(|error| format!("{error:#}"));
        of_state(&tasks)
    }

    pub fn ask(&self, question: &Question) -> Result<Answer> {
        self.read(|worker| worker.ask(question), |tasks| question.answer(tasks, &QueryMemory::unlimited()))
    }

    pub fn overview(&self) -> Result<Overview> {
        self.read(Client::overview, Tasks::overview)
    }

    /// Tells the tasks how far the log has come since they stopped.
    fn compare_with_log(&self, tasks: &Tasks) -> Result<()> {
        let (log, topics, (sender, described)) = (self.followed_log()?, tasks.topics(), mpsc::channel());
        let silence = format!("{} does not answer", log.name());
        std::thread::spawn(move || topics.iter().try_for_each(|topic| sender.send(log.describe(topic)).map_err(drop)));
        for name in tasks.topics() {
            let topic = described.recv_timeout(LOG_WAIT).map_err(|_| anyhow!(silence.clone()))??;
            tasks.survey(&name, &topic.with_context(|| format!("the topic {name} is gone"))?)?;
        }
        Ok(())
    }

    /// Has the worker do it, or else does it here. Afterwards `then` gets the engine, if it was here.
    pub fn order(
        &self,
        order: &Order,
        settings: Settings,
        report: &mut dyn FnMut(Report),
        then: impl FnOnce(&Engine, &mut Outcome) -> Result<()>,
    ) -> Result<Outcome> {
        if let Some(worker) = self.worker() {
            return worker.order(order, report);
        }
        let _signals = process::catch_signals()?;
        let engine = match order {
            Order::Check { .. } | Order::Drop { confirmed: false, .. } => {
                Engine::new(self.stopped_state()?.ok_or_else(|| self.no_pipeline())?, self.followed_log()?, settings)?
            }
            _ => self.engine(settings, matches!(order, Order::Replay(replay) if replay.sql.is_some()))?,
        };
        let outcome = engine
            .execute(order, &process::is_stopping, report)
            .and_then(|mut outcome| then(&engine, &mut outcome).map(|()| outcome));
        let closed = engine.store.close();
        outcome.and_then(|outcome| closed.map(|()| outcome))
    }

    /// An order that reads no records.
    pub fn quick_order(&self, order: &Order) -> Result<Outcome> {
        self.order(order, Settings::default(), &mut drop, |_, _| Ok(()))
    }
}
