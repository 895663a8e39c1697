//! What one query may use: memory, and time.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::{MemoryPool, MemoryReservation};

/// After this long a query gives way to ingestion, and to shorter queries.
const FAIR_TURN: Duration = Duration::from_millis(250);

thread_local! {
    static MAY_GIVE_WAY: Cell<bool> = const { Cell::new(false) };
    static CURRENT: RefCell<Option<Arc<Allowance>>> = const { RefCell::new(None) };
}

/// Once it has run short the query fails, even if DataFusion could go on by merging in another
/// order: memory must make no difference to an answer.
#[derive(Debug)]
pub struct Allowance {
    pub limit_bytes: usize,
    /// By all the queries that share the limit.
    used_bytes: Arc<AtomicUsize>,
    own_bytes: AtomicUsize,
    ran_short: AtomicBool,
    began: Instant,
    timeout: Duration,
    is_cancelled: Arc<AtomicBool>,
}

/// On Linux a priority belongs to one thread, and passes to those that it starts. It cannot be taken back.
pub fn give_way() {
    #[cfg(target_os = "linux")]
    // SAFETY: this touches no memory. If it fails, the thread merely competes as an equal.
    unsafe {
        libc::setpriority(libc::PRIO_PROCESS, 0, 19);
    }
}

/// A thread that does nothing but one query's work, so that it can give way if that takes long.
pub fn query_thread<T>(work: impl FnOnce() -> T) -> (std::thread::Builder, impl FnOnce() -> T) {
    let builder = std::thread::Builder::new().name("query".to_owned()).stack_size(super::STACK_BYTES);
    (builder, move || {
        MAY_GIVE_WAY.set(true);
        work()
    })
}

impl Allowance {
    pub fn new(limit_bytes: usize) -> Arc<Allowance> {
        Allowance::of(limit_bytes, Arc::default(), Duration::MAX, Arc::default())
    }

    fn of(
        limit_bytes: usize,
        used_bytes: Arc<AtomicUsize>,
        timeout: Duration,
        is_cancelled: Arc<AtomicBool>,
    ) -> Arc<Allowance> {
        let (own_bytes, ran_short, began) = (0.into(), false.into(), Instant::now());
        Arc::new(Allowance { limit_bytes, used_bytes, own_bytes, ran_short, began, timeout, is_cancelled })
    }

    /// For another query under the same limit of memory.
    pub fn share(&self, timeout: Duration, is_cancelled: Arc<AtomicBool>) -> Arc<Allowance> {
        Allowance::of(self.limit_bytes, self.used_bytes.clone(), timeout, is_cancelled)
    }

    /// For another attempt, in the time that is left.
    pub fn afresh(&self) -> Arc<Allowance> {
        let (used_bytes, is_cancelled) = (self.used_bytes.clone(), self.is_cancelled.clone());
        Arc::new(Allowance { used_bytes, is_cancelled, own_bytes: 0.into(), ran_short: false.into(), ..*self })
    }

    /// Returns what all queries then use.
    fn add(&self, bytes: usize) -> usize {
        self.own_bytes.fetch_add(bytes, Relaxed);
        self.used_bytes.fetch_add(bytes, Relaxed) + bytes
    }

    pub fn unlimited() -> Arc<Allowance> {
        Allowance::new(usize::MAX)
    }

    /// Makes it the [current](Self::current) one, for functions to which DataFusion hands no context.
    pub(super) fn during<T>(self: &Arc<Allowance>, work: impl FnOnce() -> T) -> T {
        let before = CURRENT.replace(Some(self.clone()));
        (work(), CURRENT.set(before)).0
    }

    pub(super) fn current() -> Arc<Allowance> {
        CURRENT.with_borrow(Clone::clone).unwrap_or_else(Allowance::unlimited)
    }

    pub(super) fn reserve(&self) -> Reserved<'_> {
        Reserved { allowance: self, bytes: 0 }
    }

    pub fn take(&self, bytes: usize) -> Result<()> {
        if self.add(bytes) > self.limit_bytes {
            self.give_back(bytes);
            self.ran_short.store(true, Relaxed);
        }
        self.check()
    }

    pub fn give_back(&self, bytes: usize) {
        self.own_bytes.fetch_sub(bytes, Relaxed);
        self.used_bytes.fetch_sub(bytes, Relaxed);
    }

    /// Fails once the query has to end. Long work calls it often.
    pub fn check(&self) -> Result<()> {
        let age = self.began.elapsed();
        if age > FAIR_TURN && MAY_GIVE_WAY.replace(false) {
            give_way();
        }
        if self.is_cancelled.load(Relaxed) {
            return Err(DataFusionError::Execution("the query was cancelled".to_owned()));
        } else if age > self.timeout {
            return Err(DataFusionError::Execution(format!(
                "the query took more than its limit of {}; ask for less, or run the worker with a longer --query-timeout",
                humantime::format_duration(self.timeout)
            )));
        } else if !self.ran_short.load(Relaxed) {
            return Ok(());
        }
        Err(DataFusionError::Execution(format!(
            "the query needs more than the {} that the worker's budget leaves for queries; ask for fewer groups, or run the worker with a larger --memory",
            ByteSize(self.limit_bytes as u64)
        )))
    }
}

/// Memory that is given back when this is dropped.
pub(super) struct Reserved<'a> {
    allowance: &'a Allowance,
    bytes: usize,
}

impl Reserved<'_> {
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        self.allowance.take(bytes).map(|()| self.bytes += bytes)
    }
}

impl Drop for Reserved<'_> {
    fn drop(&mut self) {
        self.allowance.give_back(self.bytes);
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        self.give_back(self.own_bytes.load(Relaxed));
    }
}

impl fmt::Display for Allowance {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl MemoryPool for Allowance {
    fn name(&self) -> &str {
        "query"
    }

    fn grow(&self, _: &MemoryReservation, bytes: usize) {
        self.add(bytes);
    }

    fn shrink(&self, _: &MemoryReservation, bytes: usize) {
        self.give_back(bytes);
    }

    fn try_grow(&self, _: &MemoryReservation, bytes: usize) -> Result<()> {
        self.take(bytes)
    }

    fn reserved(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }
}
