//! Format 1: one column family, with the keys of `src/store/keys.rs` and an empty catalog.

use anyhow::Result;
use rocksdb::DB;

use crate::store::keys;

/// Its envelope, and seven fields that are zero, empty or absent.
const EMPTY_CATALOG: [u8; 8] = [1, 0, 0, 0, 0, 0, 0, 0];

pub fn apply(db: &DB) -> Result<()> {
    if db.get(keys::CATALOG)?.is_none() {
        db.put(keys::CATALOG, EMPTY_CATALOG)?;
    }
    Ok(())
}
