//! Stored state: its formats, its backups, and damage to it.

use std::fs;
use std::path::Path;

use rekap::store::{Directory, Store, migrations};

use crate::support::assert_mentions;
use crate::support::site::{SALES, Site, TOTALS, files_in, sales, totals};

fn copy(from: &Path, to: &Path) {
    assert!(std::process::Command::new("cp").arg("-R").args([from, to]).status().unwrap().success());
}

fn site_with_sales() -> Site {
    let site = Site::embedded();
    for half in [0..3000, 3000..6000] {
        site.produce(&sales(half), 2);
        site.run(SALES);
    }
    site
}

/// `tests/fixtures/freeze` makes a fixture. Those of released formats never change.
#[test]
fn the_state_of_every_format_opens_whole() {
    for format in 1..=migrations::STEPS.len() {
        let (site, fixture) =
            (Site::embedded(), Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/format-{format}")));
        copy(&fixture.join("data"), &site.data());
        let read = |name| fs::read_to_string(fixture.join(name)).unwrap();
        assert_eq!(site.ok(&["query", &read("query.sql"), "--format", "json"]), read("answer.jsonl"));
        site.ok(&["verify"]);
        site.ok(&["rollback"]);
        site.call_with(&["produce", "e"], br#"{"ts": "2024-02-02", "k": "a"}"#);
        site.ok(&["run", "--until-end"]);
        if format >= 3 {
            assert_mentions(&site.last_values("frozen-visits").concat(), r#"{"k":"a","n":2353,"#);
        }
    }
}

#[test]
fn a_migration_leaves_a_copy_first_and_survives_being_cut_short() {
    let site = site_with_sales();
    let (directory, newest) = (Directory::new(site.data()), migrations::STEPS.len());
    let and_then = |step: migrations::Step| [&migrations::STEPS[..], &[step]].concat();
    let cut_short: migrations::Step = |db| {
        db.put(b"\xffhalf", b"done")?;
        anyhow::bail!("cut short")
    };
    assert!(Store::open_with(&directory, 1 << 20, &and_then(cut_short)).is_err());
    assert_eq!(fs::read_to_string(site.data().join("format")).unwrap(), newest.to_string());
    let entries = Store::open_with(&directory, 1 << 20, &and_then(|db| Ok(db.put(b"\xffwhole", b"done")?)))
        .unwrap()
        .read_through()
        .unwrap();
    let safety_copy =
        Store::open_to_read(&Directory::new(site.data().join(format!("format-{newest}-copy")))).unwrap().unwrap();
    assert_eq!(safety_copy.read_through().unwrap(), entries - 2);

    // To this release, the migrated state is now from a newer one.
    let contents = || {
        files_in(&site.data().join("state"), "")
            .into_iter()
            .map(|path| (fs::read(&path).unwrap(), path))
            .collect::<Vec<_>>()
    };
    let before = contents();
    for command in [&["query", TOTALS][..], &["run", "--until-end"], &["replay"]] {
        assert_mentions(&site.fails(command), &format!("format {}, from a newer release", newest + 1));
    }
    assert!(contents() == before);
    site.ok(&["restore", &format!("rekap-data/format-{newest}-copy"), "--replace"]);
    assert_eq!(site.rows(TOTALS), totals(0..6000));
}

#[test]
fn a_backup_of_a_running_worker_restores_and_goes_on() {
    Site::on_both_logs(|site| {
        site.produce(&sales(0..1000), 2);
        let worker = site.start(SALES, &[]);
        site.await_rows(TOTALS, &totals(0..1000));
        site.ok(&["backup", "copy"]);
        assert_mentions(&site.fails(&["backup", "copy"]), "not empty");
        assert_mentions(&site.fails(&["restore", "copy", "--replace"]), "locked");
        drop(worker);
        assert_mentions(&site.fails(&["restore", "copy"]), "already has state");
        fs::remove_dir_all(site.data()).unwrap();
        site.ok(&["restore", "copy"]);
        assert_eq!(site.rows(TOTALS), totals(0..1000));
        site.produce(&sales(1000..2000), 2);
        site.ok(&["run", "--until-end"]);
        site.ok(&["backup", "stopped"]);
        site.ok(&["restore", "stopped", "--replace"]);
        assert_eq!(site.rows(TOTALS), totals(0..2000));
    });
}

#[test]
fn damage_is_named_and_never_read_as_fewer_events() {
    let original = site_with_sales();
    let harms: [fn(&Path, Vec<u8>); 4] = [
        |path, _| fs::remove_file(path).unwrap(),
        |path, bytes| fs::write(path, &bytes[..bytes.len() / 2]).unwrap(),
        |path, bytes| fs::write(path, &bytes[..bytes.len().saturating_sub(9)]).unwrap(),
        |path, mut bytes| {
            bytes.iter_mut().step_by(300).for_each(|byte| *byte ^= 0x10);
            fs::write(path, bytes).unwrap();
        },
    ];
    let mut refusals = 0;
    for file in [files_in(&original.data().join("state"), ""), files_in(&original.data(), "format")].concat() {
        for harm in harms {
            let site = Site { topic: original.topic.clone(), ..Site::embedded() };
            copy(&original.data(), &site.data());
            let path = site.data().join(file.strip_prefix(original.data()).unwrap());
            harm(&path, fs::read(&path).unwrap());
            let ended = site.call_with(&["query", TOTALS, "--format", "csv"], b"");
            let is_named =
                ended.code == Some(1) && (ended.stderr.contains("damaged") || ended.stderr.contains("newer release"));
            assert!(
                is_named || ended.stdout.lines().nth(1) == Some(&totals(0..6000)),
                "{}: {}{}",
                path.display(),
                ended.stdout,
                ended.stderr
            );
            refusals += i32::from(is_named);
        }
    }
    assert!(refusals >= 8, "only {refusals} harms were noticed");
}

#[test]
fn a_damaged_backup_is_not_restored() {
    let site = site_with_sales();
    site.ok(&["backup", "copy"]);
    for path in files_in(&site.path("copy/state"), ".sst") {
        let mut bytes = fs::read(&path).unwrap();
        bytes[10] ^= 1;
        fs::write(path, bytes).unwrap();
    }
    assert_mentions(&site.fails(&["restore", "copy", "--replace"]), "damaged");
    assert_eq!(site.rows(TOTALS), totals(0..6000));
}
