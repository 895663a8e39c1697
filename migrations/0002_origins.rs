//! Format 2: the catalog ends with its builds' origins, where it listed discarded builds, and a store may
//! hold only some partitions of a cluster, which an earlier release would take for all.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use rocksdb::DB;

use crate::codec;
use crate::store::{Build, Edition, Staged, keys};

type Kept = (u32, BTreeMap<u32, Build>, Option<Edition>, Vec<Edition>, BTreeMap<String, Edition>, Option<Staged>);

pub fn apply(db: &DB) -> Result<()> {
    let (kept, _discarded): (Kept, Vec<u32>) = codec::read(&db.get(keys::CATALOG)?.context("there is no catalog")?)?;
    // No origins are stored as no discarded builds were, so this can run twice.
    Ok(db.put(keys::CATALOG, codec::to_bytes(&(kept, Vec::<u32>::new())))?)
}
