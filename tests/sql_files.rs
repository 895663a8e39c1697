//! Runs the cases in `tests/sql`: on unsaved cells, after a restart, and after a replay.
//!
//! A file is a run of blocks, each begun by a line such as `== query`. After `pipeline` and `events`
//! (one record a line, for each source's topic) come queries, each followed by its `rows` as CSV, by
//! `words` of them, or by words of its `refusal`, and perhaps by words of a `notice`. No other notice is allowed.
//! A query does not read the log, unless lines of `SET` before it say so.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rekap::log::{EmbeddedLog, Log};
use rekap::pipeline::Pipeline;
use rekap::query::Options;
use rekap::store::{Directory, Store};
use rekap::worker::{Engine, Order, Replay, Settings, Start};

use crate::support::site::files_in;
use crate::support::{ask_with, eventually};

fn blocks(text: &str) -> Vec<(&str, &str)> {
    text.split("\n== ")
        .skip(1)
        .map(|block| block.split_once('\n').map_or((block, ""), |(kind, body)| (kind, body.trim())))
        .collect()
}

fn failures(engine: &Engine, blocks: &[(&str, &str)]) -> Vec<String> {
    let mut failures = Vec::new();
    for case in blocks.chunk_by(|_, (kind, _)| !kind.starts_with("query")).filter(|case| case[0].0.starts_with("query"))
    {
        let (sql, of_kind) = (case[0].1, |wanted: &'static str| {
            case.iter().filter(move |(kind, _)| *kind == wanted).map(|(_, body)| *body)
        });
        let (mut options, (settings, sql)) = (Options::without_log(None), sql.rsplit_once(";\n").unwrap_or(("", sql)));
        for (name, value) in settings.split(';').filter_map(rekap::query::setting) {
            options.set(&name, value.as_deref()).unwrap();
        }
        let answer = ask_with(engine, sql, options);
        let is_right = match (&answer, case[1]) {
            (Ok((rows, notices)), ("rows", expected)) => {
                let is_given = |expected| notices.iter().any(|notice| notice.contains(expected));
                rows == expected && of_kind("notice").count() == notices.len() && of_kind("notice").all(is_given)
            }
            (Ok((rows, _)), ("words", expected)) => expected.lines().all(|words| rows.contains(words)),
            (Err(refusal), ("refusal", _)) => of_kind("refusal").all(|expected| refusal.contains(expected)),
            _ => false,
        };
        if !is_right {
            failures.push(format!(
                "{sql}\n{}",
                answer.map_or_else(|refusal| refusal, |(rows, notices)| format!("{rows}\n{notices:?}"))
            ));
        }
    }
    failures
}

fn run_file(text: &str) -> Vec<String> {
    let (blocks, folder) = (blocks(text), tempfile::tempdir().unwrap());
    let (pipeline, directory) = (Pipeline::plan(blocks[0].1).unwrap(), Directory::new(folder.path().to_owned()));
    let log = Arc::new(EmbeddedLog::new(directory.embedded_log()));
    for source in &pipeline.sources {
        if log.describe(&source.topic).unwrap().is_none() {
            log.create(&source.topic, 2).unwrap();
            let mut writer = log.writer(&source.topic).unwrap();
            (0..)
                .zip(blocks[1].1.lines())
                .for_each(|(number, line)| writer.append(number % 2, Some(b"key"), Some(line.as_bytes())).unwrap());
            writer.flush().unwrap();
        }
    }
    let open = || Engine::new(Store::open(&directory, 8 << 20).unwrap(), log.clone(), Settings::default()).unwrap();

    let (engine, stop) = (open(), AtomicBool::new(false));
    engine.adopt(&pipeline, &Start::Earliest).unwrap();
    engine.survey(false).unwrap();
    let live = std::thread::scope(|scope| {
        scope.spawn(|| engine.run(None, &|| stop.load(Relaxed), &mut |_| {}).unwrap());
        let checked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            eventually("the worker catches up", || engine.tasks().all().iter().all(|task| task.lock().lag() == 0));
            failures(&engine, &blocks)
        }));
        stop.store(true, Relaxed);
        checked.unwrap()
    });
    if !live.is_empty() {
        return live;
    }
    drop(engine);
    let engine = open();
    let restarted = failures(&engine, &blocks);
    engine.execute(&Order::Replay(Replay::default()), &|| false, &mut drop).unwrap();
    [restarted, failures(&engine, &blocks)].concat()
}

#[test]
fn every_case_holds() {
    let files = files_in(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/sql").as_ref(), ".test");
    let failures: Vec<_> = files.iter().flat_map(|path| run_file(&std::fs::read_to_string(path).unwrap())).collect();
    assert!(!files.is_empty() && failures.is_empty(), "{} cases failed:\n\n{}", failures.len(), failures.join("\n\n"));
}
