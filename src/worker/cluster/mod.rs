//! Many workers as one processor, on Kafka's own consumer groups and transactions.
//!
//! Each source topic has a changelog with as many partitions, and the group shares out the changelogs'
//! partitions. Whoever has one folds the source's partition of that number, commits its checkpoints there
//! first, and says in the group's offsets where it can be asked. RocksDB is then only a cache.

mod agreement;
mod claims;
mod commit;
mod copy;
mod holdings;
mod member;
mod restore;
mod topics;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use agreement::Link;
use anyhow::Result;
pub use claims::Mark;
pub use commit::Change;
pub use holdings::Lease;
use parking_lot::Mutex;

use self::claims::Claim;
use self::holdings::Holdings;
use self::topics::Names;
use super::Budget;
use super::errand::Peers;
use super::metrics::ClusterMetrics;
use crate::log::{Group, KafkaLog, Place, Reader, Transactor};
use crate::store::Store;

/// How a worker appears to the others.
#[derive(Debug, Clone, Default)]
pub struct Identity {
    /// With one, its partitions wait for it while it restarts.
    pub instance_id: Option<String>,
    pub url: Option<String>,
}

pub struct Cluster {
    kafka: Arc<KafkaLog>,
    store: Arc<Store>,
    names: Names,
    identity: Identity,
    /// Its name in the group.
    instance: String,
    group: Group,
    pub(super) peers: Arc<dyn Peers>,
    pub(super) metrics: ClusterMetrics,
    /// `None` until the pipeline has begun in Kafka.
    link: Mutex<Option<Link>>,
    /// Held while the catalog is read.
    catalog_reader: Mutex<Option<Box<dyn Reader>>>,
    /// The nonce of each proposal that it has seen win.
    winners: Mutex<Vec<u64>>,
    /// Whether its changelog partitions may hold builds that the catalog has forgotten.
    pub(super) needs_tidying: AtomicBool,
    reader_bytes: usize,
    /// By source, how many partitions it or its changelog has been seen to have.
    partitions: Mutex<BTreeMap<String, i32>>,
    pub(super) holdings: Holdings,
    /// As last read from the group.
    claims: Mutex<BTreeMap<Place, Claim>>,
    transactor: Mutex<Option<Transactor>>,
}

/// An error that trying again will not mend.
#[derive(Debug)]
struct Fatal(String);

impl std::fmt::Display for Fatal {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

fn is_fatal(error: &anyhow::Error) -> bool {
    error.is::<Fatal>() || crate::log::is_denial(error)
}

impl Cluster {
    /// It reaches no broker yet.
    pub fn new(
        pipeline: &str,
        kafka: Arc<KafkaLog>,
        store: Arc<Store>,
        identity: Identity,
        peers: Arc<dyn Peers>,
        budget: Budget,
    ) -> Result<Cluster> {
        // A worker that restarts after a crash then need not wait for its own session to end.
        let of_directory = || {
            let path = std::fs::canonicalize(store.directory().path())?.into_os_string().into_encoded_bytes();
            let parts = crate::codec::to_bytes(&(store.directory().id()?, host_name(), path));
            anyhow::Ok(format!("{}-{:012x}", host_name(), xxhash_rust::xxh3::xxh3_64(&parts) >> 16))
        };
        let instance = identity.instance_id.clone().map_or_else(of_directory, Ok)?;
        Ok(Cluster {
            group: Group::new(&kafka, pipeline, &instance)?,
            link: Mutex::new(Link::of(&store)?),
            names: Names(pipeline.to_owned()),
            metrics: ClusterMetrics::new()?,
            catalog_reader: Mutex::default(),
            winners: Mutex::default(),
            needs_tidying: false.into(),
            reader_bytes: budget.readers(),
            partitions: Mutex::default(),
            holdings: Holdings::default(),
            claims: Mutex::default(),
            transactor: Mutex::default(),
            kafka,
            store,
            identity,
            instance,
            peers,
        })
    }

    pub fn url(&self) -> Option<&String> {
        self.identity.url.as_ref()
    }
}

pub fn host_name() -> String {
    let mut name = [0u8; 256];
    // SAFETY: it writes at most the given length, which leaves the last zero in place.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    String::from_utf8_lossy(name.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}
