//! Metrics, dashboards and alerts against a real Prometheus; and `rekap status`.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use rekap::time;
use serde_json::Value;

use crate::support::site::{Process, SALES, Site, TOTALS, files_in, http, sales, totals};
use crate::support::topic::Topic;
use crate::support::{assert_mentions, eventually, utc};

fn in_project(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn promtool(arguments: &[&str], stdin: &str) {
    let mut command = Command::new("promtool");
    command.args(arguments).current_dir(in_project("grafana/prometheus"));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(stdin.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
}

/// Each alert's name and expression.
fn alerts() -> Vec<(String, String)> {
    let rules = std::fs::read_to_string(in_project("grafana/prometheus/alerts.yml")).unwrap();
    let values = |key| rules.lines().filter_map(move |line| Some(line.trim().strip_prefix(key)?.to_owned()));
    values("- alert: ").zip(values("expr: ")).collect()
}

/// The sum of the series whose line begins like this, if there are any.
fn total(metrics: &str, beginning: &str) -> Option<f64> {
    let lines = metrics.lines().filter(|line| line.starts_with(beginning));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).reduce(|a, b| a + b)
}

struct Prometheus {
    process: Process,
    started: i64,
}

impl Prometheus {
    fn start(site: &Site, worker: &Process) -> Prometheus {
        let target = worker.url.trim_start_matches("http://");
        let config = format!(
            "global: {{scrape_interval: 200ms, scrape_timeout: 200ms}}\nscrape_configs: [{{job_name: rekap, static_configs: [{{targets: ['{target}']}}]}}]"
        );
        let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let mut command = Command::new("prometheus");
        command.args([
            "--config.file",
            site.file("prometheus.yml", &config),
            "--storage.tsdb.path",
            "tsdb",
            "--web.listen-address",
            &address,
        ]);
        let child = command.current_dir(site.folder.path()).stderr(Stdio::null()).spawn().unwrap();
        let mut prometheus =
            Prometheus { process: Process { child, url: format!("http://{address}") }, started: time::now() };
        let ready = format!("{}/-/ready", prometheus.process.url);
        eventually("Prometheus is ready", || http().get(&ready).call().is_ok_and(|reply| reply.status() == 200));
        eventually("Prometheus scrapes", || prometheus.has_had("up == 1"));
        prometheus.started = time::now();
        prometheus
    }

    /// Whether the expression has given a number at any time so far.
    fn has_had(&self, expression: &str) -> bool {
        let request = http()
            .get(format!("{}/api/v1/query_range", self.process.url))
            .query("query", expression)
            .query("step", "0.1");
        let request = request
            .query("start", (self.started as f64 / 1e6).to_string())
            .query("end", (time::now() as f64 / 1e6).to_string());
        let reply: Value = serde_json::from_reader(request.call().unwrap().into_body().into_reader()).unwrap();
        assert_eq!(reply["status"], "success", "{expression}: {reply}");
        let samples =
            reply["data"]["result"].as_array().unwrap().iter().flat_map(|series| series["values"].as_array().unwrap());
        samples.into_iter().any(|sample| sample[1] != "NaN")
    }

    /// The alerts whose conditions have held at any time so far, however briefly.
    fn alerts(&self) -> Vec<String> {
        alerts().into_iter().filter(|(_, expression)| self.has_had(expression)).map(|(name, _)| name).collect()
    }
}

#[test]
fn the_rules_pass_their_tests_and_each_has_a_runbook_entry() {
    promtool(&["check", "config", "--syntax-only", "prometheus.yml"], "");
    promtool(&["test", "rules", "alerts_test.yml"], "");
    let [runbook, tests] = ["docs/runbook.md", "grafana/prometheus/alerts_test.yml"]
        .map(|path| std::fs::read_to_string(in_project(path)).unwrap());
    for (name, _) in alerts() {
        assert_mentions(&runbook, &format!("\n## {name}\n"));
        assert_mentions(&tests, &format!("alertname: {name}\n"));
    }
}

#[test]
fn every_panel_has_data_and_alerts_tell_faults_from_health() {
    let site = Site::kafka();
    let topic = Topic::create(&site, 2, &[]);
    let shop = std::fs::read_to_string(in_project("examples/shop.sql")).unwrap().replace("'sales'", "'{topic}'")
        + "CREATE STREAM busy AS SELECT count(*) FROM tumble(sales, ts, INTERVAL '1 second') GROUP BY window_start;";
    let worker = site.start(&shop, &["--checkpoint-interval", "300ms"]);
    eventually("the worker is ready", || worker.get("/readyz") == "ready\n");
    let prometheus = Prometheus::start(&site, &worker);
    let sale = |n: u32| {
        format!(r#"{{"ts":"{}","city":"c{}","user_id":{n},"amount":1,"latency_ms":{n}}}"#, utc(time::now()), n % 5)
    };
    for _ in 0..6 {
        site.produce(&(0..60_000).map(sale).collect::<Vec<_>>(), 2);
        site.rows("SELECT count(*) FROM sales");
    }
    eventually("a replay is scraped", || {
        site.ok(&["replay"]).contains("rebuilt") && prometheus.has_had("rekap_replay_remaining_seconds")
    });
    eventually("the figures are scraped", || prometheus.has_had("shop_revenue_today"));
    std::thread::sleep(Duration::from_secs(2));
    assert_eq!(prometheus.alerts(), [""; 0], "busy, replaying and idle are all healthy");
    promtool(&["check", "metrics"], &worker.get("/metrics"));

    let failing = format!(
        "{shop} CREATE METRIC too_many WITH (max_series = 2) AS SELECT city, count(*) AS value FROM sales GROUP BY 1;"
    );
    site.ok(&["replay", site.file("failing.sql", &failing)]);
    site.produce(&vec!["{broken".to_owned(); 20_000], 2);
    eventually("the faults show", || prometheus.alerts() == ["RekapManyRejects", "RekapMetricFailing"]);
    topic.recreate(2);
    eventually("the gap shows", || prometheus.alerts().contains(&"RekapPartitionStalled".to_owned()));
    drop(worker);
    eventually("the worker is missed", || prometheus.alerts().contains(&"RekapWorkerDown".to_owned()));

    for (_, expression) in alerts() {
        let names =
            expression.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| word.starts_with("rekap_"));
        names.for_each(|name| assert!(prometheus.has_had(name), "no worker exports {name}"));
    }
    let mut dashboards = files_in(&in_project("grafana/dashboards"), ".json");
    // The tests of the Postgres protocol run this one.
    dashboards.retain(|path| !path.ends_with("history.json"));
    assert_eq!(dashboards.len(), 5);
    for path in dashboards {
        let dashboard: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        for panel in dashboard["panels"].as_array().unwrap() {
            assert!(
                panel["description"].is_string() && panel["fieldConfig"]["defaults"]["unit"].is_string(),
                "{panel}"
            );
            for target in panel["targets"].as_array().unwrap() {
                let expression = target["expr"].as_str().unwrap();
                assert!(expression.contains("$pipeline") && expression.contains("$worker"), "{expression}");
                let expression = expression
                    .replace("$pipeline", &site.topic)
                    .replace("$worker", ".*")
                    .replace("$__rate_interval", "5s");
                assert!(prometheus.has_had(&expression), "{} has no data: {expression}", panel["title"]);
            }
        }
    }
}

#[test]
fn outcomes_add_up_and_series_go_with_their_subject() {
    let site = Site::embedded();
    let expiring = SALES
        .replace("by_city AS", "by_city WITH (tilt = '1 hour for 1 day') AS")
        .replace("FROM sales", "FROM sales WHERE n <> 5");
    site.produce(&[sales(0..3000), vec!["{".to_owned()]].concat(), 1);
    let worker = site.start(&expiring, &[]);
    eventually("all is read", || total(&worker.get("/metrics"), "rekap_records_read_total") == Some(3001.0));
    site.produce(&sales(0..2), 1);
    eventually("the late ones are read", || total(&worker.get("/metrics"), "rekap_records_read_total") == Some(3003.0));
    let metrics = worker.get("/metrics");
    let outcome = |outcome| total(&metrics, &format!("rekap_records_total{{outcome=\"{outcome}\"")).unwrap();
    assert_eq!(["applied", "filtered", "expired", "tombstone", "rejected"].map(outcome), [2999.0, 1.0, 2.0, 0.0, 1.0]);

    site.exits(
        0,
        &["replay", site.file("renamed.sql", &expiring.replace("sales", "orders").replace("by_city", "cities"))],
    );
    let metrics = worker.get("/metrics");
    assert!(
        !metrics.contains("\"sales\"")
            && !metrics.contains("by_city")
            && total(&metrics, "rekap_replay_records").is_none(),
        "{metrics}"
    );
    assert_eq!(total(&metrics, "rekap_records_read_total{source=\"orders\""), Some(0.0));
}

#[test]
fn a_metric_exports_its_rows_and_when_it_fails_only_says_so() {
    let site = Site::embedded();
    let pipeline = format!(
        "{SALES} CREATE METRIC sold WITH (max_series = 4) AS SELECT city, sum(n) AS value FROM sales GROUP BY city;"
    );
    site.produce(&[sales(0..3), vec![r#"{"ts":"2024-03-01","city":"a\"b\n} 1","n":7}"#.to_owned()]].concat(), 1);
    let worker = site.start(&pipeline, &[]);
    eventually("it is exported", || total(&worker.get("/metrics"), "sold{") == Some(10.0));
    promtool(&["check", "metrics"], &worker.get("/metrics"));
    assert_mentions(&worker.get("/metrics"), r#"sold{city="a\"b\n} 1",pipeline="shop"} 7"#);
    site.produce(&[r#"{"ts":"2024-03-01","city":"a fifth","n":1}"#.to_owned()], 1);
    eventually("it fails", || total(&worker.get("/metrics"), "rekap_metric_failed") == Some(1.0));
    assert_eq!(total(&worker.get("/metrics"), "sold{"), None);
    assert_mentions(&site.ok(&["status"]), "fault: the metric sold fails: it has 5 series, and max_series is 4");

    for (old, new, named) in [
        ("AS value", "AS worth", "column named value"),
        ("sum(n) AS value", "max(n) AS value", "by_city has no max(n)"),
        ("SELECT city, sum", "SELECT upper(city), sum", "cannot be a label"),
        ("SELECT city, sum", "SELECT city AS job, sum", "cannot be a label"),
        ("METRIC sold", "METRIC rekap_sold", "not one of Rekap's"),
    ] {
        assert_mentions(&site.fails(&["check", site.file("bad.sql", &pipeline.replace(old, new))]), named);
    }
}

#[test]
fn status_and_the_system_tables_agree_with_or_without_a_worker() {
    let site = Site::embedded();
    site.produce(&[sales(0..99), vec!["{".to_owned()]].concat(), 2);
    let worker = site.start(SALES, &["--log-format", "json"]);
    site.await_rows(TOTALS, &totals(0..99));
    site.exits(3, &["replay", site.file("new.sql", &SALES.replace("sum(n)", "max(n)")), "--as", "trial"]);
    let check = |is_running: bool, lag: i64, headline: &str| {
        let status: Value = serde_json::from_str(&site.ok(&["status", "--json"])).unwrap();
        assert_eq!((&status["is_worker_running"], &status["rejects"][0]["offset"]), (&is_running.into(), &49.into()));
        assert_eq!(
            (&status["partitions"][0]["lag_records"], &status["summaries"][1]["branch"]),
            (&lag.into(), &"trial".into())
        );
        assert_eq!(
            site.rows("SELECT count(*), sum(next_offset), sum(lag_records) FROM system.partitions"),
            format!("2,100,{lag}")
        );
        let coverage = "by_city,live,2024-03-01T00:00:00Z,2024-03-01T01:38:00Z";
        assert_eq!(
            site.rows("SELECT name, role, covers_from, covers_to FROM system.summaries WHERE branch IS NULL"),
            coverage
        );
        [headline, "branch trial", "not valid JSON"]
            .iter()
            .for_each(|text| assert_mentions(&site.ok(&["status"]), text));
    };
    check(true, 0, "shop: running, caught up");
    assert_eq!(site.rows("SELECT min(stored_bytes) > 0 FROM system.summaries"), "true");
    assert_eq!(worker.terminate(), Some(0));
    assert!(
        site.log()
            .lines()
            .all(|line| serde_json::from_str::<Value>(line).is_ok_and(|line| line["message"].is_string())),
        "{}",
        site.log()
    );
    site.produce(&sales(99..100), 2);
    check(false, 1, "shop: no worker is running, 1 records behind");

    let _watcher = site.spawn(&["status", "--watch", "--json"]);
    eventually("it is shown again", || site.log().matches("is_worker_running").count() >= 2);
    assert_mentions(&site.fails(&["query", "SELEC", "--log-format", "json"]), r#""level":"ERROR""#);
}

#[test]
fn lag_in_seconds_grows_while_a_partition_is_stopped() {
    let site = Site::kafka();
    let topic = Topic::create(&site, 1, &[]);
    site.run(SALES);
    site.produce(&sales(0..10), 1);
    topic.expire(&[5]);
    let worker = site.start(&format!("{SALES} CREATE METRIC n AS SELECT count(*) AS value FROM sales;"), &[]);
    eventually("the lag grows", || total(&worker.get("/metrics"), "rekap_lag_seconds") > Some(1.5));
    let names =
        ["rekap_lag_records", "rekap_retention_unread_ratio", "rekap_log_start_offset", "rekap_partition_stalled"];
    assert_eq!(names.map(|name| total(&worker.get("/metrics"), name).unwrap()), [10.0, 1.0, 5.0, 1.0]);
    assert_mentions(&site.ok(&["status"]), "STOPPED at a gap");
    assert_eq!(["n{", "rekap_metric_failed"].map(|name| total(&worker.get("/metrics"), name)), [None, Some(1.0)]);
}

#[test]
fn a_worker_that_has_lost_its_log_does_not_claim_to_be_caught_up() {
    let site = Site::embedded();
    site.produce(&sales(0..10), 1);
    let worker = site.start(SALES, &[]);
    site.await_rows(TOTALS, &totals(0..10));
    let description = site.data().join("log").join(&site.topic).join("topic.json");
    let whole = std::fs::read(&description).unwrap();
    std::fs::write(&description, "{").unwrap();
    eventually("it says so", || site.ok(&["status"]).contains("UNREACHABLE"));
    assert_eq!(total(&worker.get("/metrics"), "rekap_log_reachable"), Some(0.0));
    assert_mentions(&site.exits(0, &["query", TOTALS]).stderr, "may lag");
    std::fs::write(&description, whole).unwrap();
    eventually("it recovers", || site.ok(&["status"]).contains("caught up"));
}
