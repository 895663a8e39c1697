//! Format 2. The catalog ends with its builds' origins, where it listed discarded builds. Each sum ends with
//! a floor under its values, which for the old ones is unknown. A store may hold only some partitions of a
//! cluster, which an earlier release would take for all.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use rocksdb::{DB, Direction, IteratorMode};
use serde_bytes::ByteBuf;

use crate::codec;
use crate::store::{Build, Edition, Staged, keys};

type Kept = (u32, BTreeMap<u32, Build>, Option<Edition>, Vec<Edition>, BTreeMap<String, Edition>, Option<Staged>);

pub fn apply(db: &DB) -> Result<()> {
    let (kept, _discarded): (Kept, Vec<u32>) = codec::read(&db.get(keys::CATALOG)?.context("there is no catalog")?)?;
    for (&id, build) in kept.1.iter().chain(kept.5.iter().flat_map(|staged| &staged.builds)) {
        add_floors(db, id, &build.shape)?;
    }
    // No origins are stored as no discarded builds were, so this can run twice.
    Ok(db.put(keys::CATALOG, codec::to_bytes(&(kept, Vec::<u32>::new())))?)
}

fn add_floors(db: &DB, build: u32, shape: &str) -> Result<()> {
    let keys = keys::build(build);
    for entry in db.iterator(IteratorMode::From(&keys.start, Direction::Forward)).take_while(|_| shape.contains("Sum "))
    {
        let (key, value) = entry?;
        if *key >= *keys.end {
            break;
        } else if key.len() < keys::BUCKET_BYTES {
            continue;
        }
        let mut measures: Vec<ByteBuf> = codec::read(&value)?;
        // A shape ends with the measures.
        for (saved, kind) in
            measures.iter_mut().rev().zip(shape.rsplit(", ")).filter(|(_, kind)| kind.starts_with("Sum "))
        {
            let has_no_floor = match kind.starts_with("Sum float") {
                true => codec::read_part::<(f64, f64, u64)>(saved).is_ok(),
                false => codec::read_part::<(i128, i64, u64)>(saved).is_ok(),
            };
            if has_no_floor {
                codec::write_part(&f32::INFINITY.to_bits(), saved);
            }
        }
        db.put(key, codec::to_bytes(&measures))?;
    }
    Ok(())
}
