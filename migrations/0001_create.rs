//! Format 1: one column family, with the keys of `src/store/keys.rs` and an empty catalog.

use anyhow::Result;
use rocksdb::DB;

use crate::codec;
use crate::store::{Catalog, keys};

pub fn apply(db: &DB) -> Result<()> {
    if db.get(keys::CATALOG)?.is_none() {
        db.put(keys::CATALOG, codec::to_bytes(&Catalog::default()))?;
    }
    Ok(())
}
