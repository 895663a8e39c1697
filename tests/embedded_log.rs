//! The embedded log, through torn writes and damage.

use std::fs;
use std::time::Duration;

use anyhow::Result;
use rekap::log::{Delivery, EmbeddedLog, Log};

use crate::support::{assert_mentions, for_seeds};

fn append(log: &EmbeddedLog, numbers: std::ops::Range<u32>) -> Result<()> {
    let mut writer = log.writer("t")?;
    numbers.into_iter().try_for_each(|number| writer.append(0, None, Some(number.to_string().as_bytes())))?;
    writer.flush()
}

fn read(log: &EmbeddedLog, from: i64) -> Result<Vec<u32>> {
    let (mut reader, mut numbers, mut is_done) = (log.reader(0)?, Vec::new(), false);
    reader.follow(0, "t", 0, from)?;
    while !is_done {
        reader.read(Duration::ZERO, &mut |_, delivery| {
            match delivery {
                Delivery::Records(records) => numbers.extend(
                    records.iter().map(|record| str::from_utf8(record.value.unwrap()).unwrap().parse::<u32>().unwrap()),
                ),
                _ => is_done = true,
            }
            Ok(())
        })?;
    }
    Ok(numbers)
}

fn new_log() -> (tempfile::TempDir, EmbeddedLog) {
    let folder = tempfile::tempdir().unwrap();
    let log = EmbeddedLog::new(folder.path().to_owned());
    log.create("t", 1).unwrap();
    (folder, log)
}

#[test]
fn a_write_torn_at_any_point_loses_nothing_that_was_flushed() {
    for_seeds(60, |random| {
        let (folder, log) = new_log();
        let [frames, index] = ["t/0.log", "t/0.index"].map(|name| folder.path().join(name));
        append(&log, 0..50).unwrap();
        let before = [&frames, &index].map(|path| fs::read(path).unwrap().len());
        append(&log, 50..100).unwrap();
        // Frames are synced before the index is written, so only one of them is torn.
        let (torn, kept) = if random.bool() { (&index, before[1]) } else { (&frames, before[0]) };
        if torn == &frames {
            fs::write(&index, &fs::read(&index).unwrap()[..before[1]]).unwrap();
        }
        let mut bytes = fs::read(torn).unwrap();
        bytes.truncate(random.usize(kept..bytes.len()));
        bytes.extend(vec![random.u8(1..2) * 0xAA; random.usize(0..60)]);
        fs::write(torn, bytes).unwrap();

        assert_eq!(read(&log, 0).unwrap(), Vec::from_iter(0..50));
        append(&log, 100..120).unwrap();
        let survivors = if torn == &index { 0..100 } else { 0..50 };
        assert_eq!(read(&log, 0).unwrap(), Vec::from_iter(survivors.chain(100..120)));
    });
}

#[test]
fn damage_is_named_and_never_skipped() {
    let (folder, log) = new_log();
    (0..3).for_each(|frame| append(&log, frame * 10..frame * 10 + 10).unwrap());
    let path = folder.path().join("t/0.log");
    let mut bytes = fs::read(&path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(&path, &bytes).unwrap();
    assert_mentions(&format!("{:#}", read(&log, 0).unwrap_err()), "0.log is damaged at offset 10");
    fs::write(&path, &bytes[..middle]).unwrap();
    assert_mentions(&format!("{:#}", append(&log, 0..1).unwrap_err()), "damaged");
}

#[test]
fn writers_take_turns_and_a_reader_starts_anywhere() {
    let (_folder, log) = new_log();
    std::thread::scope(|scope| {
        for writer in 0..4 {
            let log = &log;
            scope.spawn(move || {
                (0..10).for_each(|turn| append(log, writer * 1000 + turn * 7..writer * 1000 + turn * 7 + 7).unwrap())
            });
        }
    });
    let all = read(&log, 0).unwrap();
    for writer in 0..4 {
        assert_eq!(
            Vec::from_iter(all.iter().copied().filter(|number| number / 1000 == writer)),
            Vec::from_iter(writer * 1000..writer * 1000 + 70)
        );
    }
    (0..=all.len()).for_each(|from| assert_eq!(read(&log, from as i64).unwrap(), all[from..]));
}

#[test]
fn a_topic_name_cannot_leave_the_folder() {
    let (_folder, log) = new_log();
    ["../x", "..", "a/b", ""].iter().for_each(|name| assert!(log.create(name, 1).is_err(), "{name}"));
}
