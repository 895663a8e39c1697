//! The process itself: its logs, its limits, its signals and its end.

use std::io::IsTerminal;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Result;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use super::Exit;
use crate::sql::STACK_BYTES;

static LOGS_JSON: AtomicBool = AtomicBool::new(false);
static IS_STOPPING: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    /// One object a line
    Json,
}

pub fn prepare(log_format: LogFormat) {
    let filter = EnvFilter::try_from_env("REKAP_LOG").unwrap_or_else(|_| EnvFilter::new("rekap=info"));
    let is_terminal = std::io::stderr().is_terminal();
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).with_target(false);
    LOGS_JSON.store(matches!(log_format, LogFormat::Json), Relaxed);
    match log_format {
        LogFormat::Text => logs.with_ansi(is_terminal).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
    let mut open_files = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: these calls touch only the struct that they are given.
    unsafe {
        // Each partition and each of RocksDB's files takes a descriptor, and 1024 is a common default.
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut open_files) == 0 {
            open_files.rlim_cur = open_files.rlim_max.min(1 << 20);
            libc::setrlimit(libc::RLIMIT_NOFILE, &open_files);
        }
        // A limit on a file's size is then an error like any full disk.
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
    }
}

fn runtime() -> Result<Runtime> {
    Ok(tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .thread_stack_size(STACK_BYTES)
        .enable_all()
        .build()?)
}

/// While the runtime lives, Ctrl-C only sets `flag`.
pub fn on_interrupt(flag: Arc<AtomicBool>) -> Result<Runtime> {
    let runtime = runtime()?;
    let mut interrupt = runtime.block_on(async { signal(SignalKind::interrupt()) })?;
    runtime.spawn(async move {
        while interrupt.recv().await.is_some() {
            flag.store(true, Relaxed);
        }
    });
    Ok(runtime)
}

/// While the runtime lives, SIGTERM and SIGINT only make [`is_stopping`] true. A second Ctrl-C ends the process.
pub fn catch_signals() -> Result<Runtime> {
    let runtime = runtime()?;
    let inside = runtime.enter();
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    runtime.spawn(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        stop();
        interrupt.recv().await;
        exit(Exit::Failed)
    });
    drop(inside);
    Ok(runtime)
}

pub fn logs_json() -> bool {
    LOGS_JSON.load(Relaxed)
}

pub fn stop() {
    IS_STOPPING.store(true, Relaxed);
}

pub fn is_stopping() -> bool {
    IS_STOPPING.load(Relaxed)
}

/// Skips C and C++ destructors, which could run under a thread that still waits for a broker.
pub fn exit(exit: Exit) -> ! {
    // SAFETY: everything that must last has been synced, and output is flushed as it is written.
    unsafe { libc::_exit(exit as i32) }
}
