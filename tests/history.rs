//! Edits, branches, seams and the first run's start, from the command line.

use rekap::store::{Checkpoint, Directory, Entries, Store, keys};

use crate::support::site::{SALES, Site, TOTALS, sales, totals};
use crate::support::topic::Topic;
use crate::support::{assert_mentions, at};

const DAY: i64 = 1440;

fn with_max() -> String {
    SALES.replace("sum(n)", "sum(n), max(n)")
}

/// Five days are summarised, and the log keeps those from 08:20 on the third.
fn five_days_partly_forgotten(pipeline: &str) -> Site {
    let site = Site::kafka();
    let topic = Topic::create(&site, 2, &[]);
    site.produce(&sales(0..5 * DAY), 2);
    site.run(pipeline);
    topic.expire(&[DAY + 250, DAY]);
    site
}

#[test]
fn an_edit_keeps_backfills_rebuilds_and_retires() {
    Site::on_both_logs(|site| {
        let first = format!(
            "{SALES} CREATE SUMMARY kept AS SELECT min(n) FROM sales; CREATE SUMMARY gone AS SELECT stddev(n) FROM sales;"
        );
        let edited = format!(
            "{} CREATE SUMMARY renamed AS SELECT MIN( n ) FROM sales; CREATE SUMMARY added AS SELECT approx_distinct(n) FROM sales;",
            with_max()
        );
        site.produce(&sales(0..100), 2);
        let _worker = site.start(&first, &[]);
        site.await_rows(TOTALS, &totals(0..100));
        let plan = site.ok(&["check", site.file("edited.sql", &edited)]);
        for line in
            ["renamed: kept", "gone: retired", "by_city: changed", "added: new; backfilled", "up to 100 records"]
        {
            assert_mentions(&plan, line);
        }
        site.ok(&["replay", "edited.sql"]);
        site.produce(&sales(100..200), 2);
        site.await_rows(
            "SELECT (SELECT max(n) FROM sales), (SELECT min(n) FROM sales), (SELECT approx_distinct(n) FROM sales)",
            "199,0,200",
        );
        site.fails(&["query", "SELECT stddev(n) FROM sales"]);
        site.ok(&["rollback"]);
        site.await_rows("SELECT count(n), round(stddev(n)) FROM sales", "200,58.0");
        site.fails(&["query", "SELECT max(n) FROM sales"]);
        assert_mentions(&site.fails(&["rollback"]), "no earlier pipeline");
    });
}

#[test]
fn run_takes_a_rewording_and_refuses_a_change() {
    let site = Site::embedded();
    site.produce(&sales(0..10), 1);
    site.run(SALES);
    site.run(
        &SALES
            .replace("by_city", "cities")
            .replace("n BIGINT", "unused TEXT, N BIGINT")
            .replace("sum(n)", "SUM(N) AS total"),
    );
    assert_mentions(&site.ok(&["verify"]), "cities: ");
    for (changed, named) in [
        (with_max(), "rekap replay FILE"),
        (SALES.replace("n BIGINT", "n INT"), "differs in meaning"),
        (SALES.replace("shop", "other"), "belongs to the pipeline shop"),
    ] {
        assert_mentions(&site.fails(&["run", site.file("p.sql", &changed), "--until-end"]), named);
    }
}

#[test]
fn a_wrong_filter_is_fixed_from_the_seam_and_joined_only_on_purpose() {
    let wrong = SALES.replace("FROM sales", "FROM sales WHERE n % 2 = 0");
    let site = five_days_partly_forgotten(&wrong);
    assert_mentions(&site.ok(&["check", site.file("fixed.sql", SALES)]), "seam, 2024-03-03T08:19:00Z");
    site.ok(&["replay", "fixed.sql", "--as", "fix"]);
    let diff = site.ok(&["diff", "fix", "--format", "csv"]);
    assert_mentions(&diff, "by_city,total,count(*),1440,2880,1440");
    assert_mentions(diff.lines().nth(1).unwrap(), "sum(n)");
    site.ok(&["promote", "fix"]);
    assert_mentions(&site.fails(&["query", TOTALS]), "seam, 2024-03-03T08:19:00Z");
    assert_eq!(site.rows(&format!("{TOTALS} WHERE ts >= '2024-03-03 09:00'")), totals(2 * DAY + 540..5 * DAY));

    site.ok(&["promote", "--accept-history"]);
    let counts = |unit, times| {
        site.rows(&format!(
            "SELECT count(*) FROM sales {times} GROUP BY date_trunc('{unit}', ts) ORDER BY date_trunc('{unit}', ts)"
        ))
    };
    assert_eq!(counts("day", ""), "720\n720\n720\n1440\n1440");
    assert_eq!(counts("hour", "WHERE ts >= '2024-03-03 07:00' AND ts < '2024-03-03 11:00'"), "30\n30\n60\n60");
    site.ok(&["replay", site.file("more.sql", &with_max())]);
    assert_eq!(counts("day", ""), "720\n720\n720\n1440\n1440");
    site.ok(&["rollback"]);
    site.ok(&["rollback"]);
    site.fails(&["query", TOTALS]);
}

#[test]
fn drop_says_what_the_log_cannot_rebuild_and_asks() {
    let site = five_days_partly_forgotten(SALES);
    assert_mentions(&site.fails(&["drop", "by_city"]), "is live");
    site.ok(&["replay", site.file("new.sql", &with_max())]);
    let declined = site.call_with(&["drop", "by_city"], b"n\n");
    assert_mentions(&declined.stderr, "the log cannot rebuild what it holds from before 2024-03-03T08:19:00Z");
    assert_eq!((declined.code, site.rows(TOTALS)), (Some(1), totals(0..5 * DAY)));
    site.ok(&["replay", "pipeline.sql", "--as", "old"]);
    site.ok(&["drop", "old", "--yes"]);
    assert_eq!(site.rows(TOTALS), totals(0..5 * DAY));
    assert_eq!(site.call_with(&["drop", "by_city"], b"y\n").code, Some(0));
    assert_mentions(&site.fails(&["query", TOTALS]), "nothing holds the time before it");
    site.fails(&["rollback"]);
}

#[test]
fn a_changed_event_time_or_zone_is_never_spliced() {
    let site = five_days_partly_forgotten(SALES);
    let shifted =
        SALES.replace("n BIGINT", "n BIGINT, due TIMESTAMP AS (ts + INTERVAL '48 hours')").replace("= 'ts'", "= 'due'");
    assert_mentions(&site.ok(&["replay", site.file("new.sql", &shifted)]), "from 2024-03-05T08:2");
    assert_mentions(&site.fails(&["query", TOTALS]), "seam");
    assert_mentions(&site.fails(&["promote", "--accept-history"]), "same event time");
    site.ok(&["replay"]);
    assert_mentions(
        &site.exits(0, &["query", &format!("{TOTALS} WHERE due >= '2024-03-06'")]).stderr,
        "seam is an estimate",
    );
    assert_eq!(site.rows(&format!("{TOTALS} WHERE due >= '2024-03-06'")), totals(3 * DAY..5 * DAY));
    site.ok(&["rollback"]);
    assert_eq!(site.rows(TOTALS), totals(0..5 * DAY));
}

#[test]
fn a_lost_record_dated_in_the_future_is_a_gap_and_does_not_move_the_seam() {
    let site = Site::kafka();
    let topic = Topic::create(&site, 1, &[]);
    site.produce(&[vec![r#"{"ts":"2099-01-01","n":0}"#.to_owned()], sales(0..2 * DAY)].concat(), 1);
    site.run(SALES);
    topic.expire(&[10]);
    assert_mentions(&site.ok(&["replay", site.file("new.sql", &with_max())]), "from 2024-03-01T01:00:00Z");
    assert_mentions(
        &site.exits(0, &["query", "SELECT max(n) FROM sales WHERE ts >= '2024-03-02'"]).stderr,
        "gap from 2099",
    );
    assert_eq!(
        site.exits(0, &["query", "SELECT max(n) FROM sales WHERE ts >= '2024-03-02' AND ts < '2025-01-01'"]).stderr,
        ""
    );
    assert_eq!(site.rows("SELECT count(*) FROM sales"), (2 * DAY + 1).to_string());
}

#[test]
fn history_starts_where_asked_and_a_replay_extends_it() {
    Site::on_both_logs(|site| {
        site.produce(&sales(0..4 * DAY), 2);
        site.ok(&["run", site.file("p.sql", SALES), "--until-end", "--start", "latest"]);
        assert_mentions(&site.exits(0, &["query", TOTALS]).stderr, "not read from its first record");
        if site.brokers.is_some() {
            site.ok(&["drop", "--pipeline", "--yes"]);
        } else {
            std::fs::remove_dir_all(site.data().join("state")).unwrap();
            ["format", "sealed"].iter().for_each(|name| std::fs::remove_file(site.data().join(name)).unwrap());
        }

        site.ok(&["run", "p.sql", "--until-end", "--start", "2024-03-04"]);
        site.ok(&["replay"]);
        assert_eq!(site.rows(TOTALS), totals(3 * DAY..4 * DAY));
        assert_eq!(site.exits(0, &["query", &format!("{TOTALS} WHERE ts >= '2024-03-04 01:00'")]).stderr, "");
        site.ok(&["replay", site.file("new.sql", &with_max())]);
        site.ok(&["replay", "--from", "2024-03-02"]);
        assert_eq!(site.rows(TOTALS), totals(DAY..4 * DAY));
        site.ok(&["rollback"]);
        site.ok(&["verify"]);
        assert_eq!(site.rows(TOTALS), totals(DAY..4 * DAY));
        site.ok(&["replay", "--from", "2020-01-01"]);
        assert_eq!((site.rows(TOTALS), site.exits(0, &["query", TOTALS]).stderr), (totals(0..4 * DAY), String::new()));
    });
}

#[test]
fn verify_names_the_cells_that_differ_and_replay_mends_them() {
    let site = five_days_partly_forgotten(SALES);
    assert_mentions(&site.ok(&["verify"]), "buckets agree with the log");
    {
        let store = Store::open(&Directory::new(site.data()), 1 << 20).unwrap();
        let shelf = keys::Shelf { build: store.catalog().live.unwrap().builds["by_city"], partition: 1 };
        let (mut entries, mut cursor) = (Entries::default(), store.cursor());
        // The cell of another day, so that it is valid but wrong.
        cursor.seek(&shelf.bucket(2, at("2024-03-01")));
        let (key, value) = cursor.entry().unwrap().unwrap();
        let measures: Vec<&serde_bytes::Bytes> = rekap::codec::read(value).unwrap();
        entries.put(&[&shelf.bucket(2, at("2024-03-04")), &key[keys::BUCKET_BYTES..]], &measures);
        entries.put(&[&shelf.bucket(2, at("2024-03-04")), b"\x03zz"], &measures);
        store.commit(&Checkpoint { shelves: vec![entries], ..Checkpoint::default() }, Vec::new()).unwrap();
    }
    assert_ne!(site.rows(TOTALS), totals(0..5 * DAY));
    let found = site.exits(1, &["verify"]).stdout;
    assert_mentions(&found, "partition 1, 1 day from 2024-03-04T00:00:00Z, city = c0 differs");
    assert_mentions(&found, "city = zz is stored, but the log does not give it");
    site.ok(&["verify", "--from", "2024-03-05"]);
    let _worker = site.start(SALES, &[]);
    assert_mentions(
        &site.ok(&["replay", "--only", "by_city", "--from", "2024-03-04", "--to", "2024-03-05"]),
        "2 cells changed",
    );
    site.ok(&["verify"]);
    assert_eq!(site.rows(TOTALS), totals(0..5 * DAY));
}

#[test]
fn a_replay_whose_caller_is_killed_changes_nothing_in_the_worker() {
    let site = Site::embedded();
    site.produce(&sales(0..300_000), 2);
    let _worker = site.start(SALES, &["--threads", "1"]);
    site.await_rows(TOTALS, &totals(0..300_000));
    let edited = site.file("new.sql", &with_max());
    for wait_ms in [20, 60, 120] {
        let replay = site.spawn(&["replay", edited]);
        std::thread::sleep(std::time::Duration::from_millis(wait_ms));
        drop(replay);
        assert_eq!(site.rows(TOTALS), totals(0..300_000));
    }
    site.ok(&["replay", edited]);
    assert_eq!(site.rows("SELECT max(n) FROM sales"), "299999");
}

#[test]
fn a_retired_build_still_serves_the_history_of_a_later_one() {
    let site = five_days_partly_forgotten(SALES);
    site.ok(&["replay", site.file("mistake.sql", &SALES.replace("FROM sales", "FROM sales WHERE n < 0"))]);
    site.ok(&["replay", site.file("fixed.sql", &with_max())]);
    assert_eq!(site.rows(TOTALS), totals(0..5 * DAY));
}
