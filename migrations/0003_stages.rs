//! Format 3. The catalog ends with its streams' stages, and the embedded log's records can have headers.

use anyhow::{Context, Result};
use rocksdb::DB;

use crate::codec;
use crate::store::{Catalog, keys};

pub fn apply(db: &DB) -> Result<()> {
    let mut catalog = db.get(keys::CATALOG)?.context("there is no catalog")?;
    if codec::read::<Catalog>(&catalog).is_err() {
        codec::write_part(&Vec::<u32>::new(), &mut catalog);
    }
    Ok(db.put(keys::CATALOG, catalog)?)
}
