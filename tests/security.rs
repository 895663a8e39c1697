//! Tokens and TLS between workers, and TLS, SASL and permissions towards Kafka.

use std::process::{Command, Stdio};

use crate::support::brokers::{Brokers, free_port};
use crate::support::site::{SALES, Site, TOTALS, http, sales, totals};
use crate::support::{assert_mentions, eventually};

const TOKEN: &str = "token-hunter2";

fn assert_no_secret(site: &Site, printed: &str) {
    assert!(!printed.contains("hunter2"), "{printed}");
    assert_eq!(Command::new("grep").args(["-r", "hunter2"]).arg(site.data()).status().unwrap().code(), Some(1));
}

#[test]
fn beyond_loopback_a_worker_needs_a_token() {
    let site = Site::embedded();
    site.produce(&sales(0..10), 1);
    assert_mentions(&site.fails(&["run", site.file("p.sql", SALES), "--listen", "0.0.0.0:0"]), "needs a token");
    let worker = site.start(SALES, &["--token-file", site.file("token", &format!("{TOKEN}\r\n"))]);
    let status = |path: &str, token: &str| {
        http()
            .get(format!("{}{path}", worker.url))
            .header("authorization", format!("Bearer {token}"))
            .call()
            .unwrap()
            .status()
    };
    eventually("it is ready", || status("/readyz", "") == 200);
    let statuses = [("/healthz", ""), ("/metrics", ""), ("/metrics", "token"), ("/metrics", TOKEN)]
        .map(|(path, token)| status(path, token));
    assert_eq!(statuses, [200, 401, 401, 200]);
    for command in [&["query", TOTALS][..], &["status"], &["replay"]] {
        assert_mentions(&site.fails(command), "needs its token");
        assert_no_secret(&site, &site.ok(&[command, &["--token", TOKEN]].concat()));
    }
    assert_no_secret(&site, &site.log());
}

#[test]
fn workers_ask_each_other_over_tls() {
    let [first, second] = Site::pair();
    first.produce(&sales(0..100), 2);
    let [ca, certificate, key] = first.certificates();
    let client = ["--token", TOKEN, "--tls-ca", &ca];
    let server = [&client[..], &["--tls-cert", &certificate, "--tls-key", &key, "--advertise", "localhost"]].concat();
    let workers = [first.start(SALES, &server), second.start(SALES, &server)];
    assert!(workers.iter().all(|worker| worker.url.starts_with("https://localhost:")));
    let ask = |sql| first.ok(&[&["query", sql, "--format", "csv"], &client[..]].concat());
    eventually("both have a partition", || {
        ask("SELECT count(DISTINCT worker) FROM system.partitions").ends_with("\n2\n")
    });
    eventually("the totals are whole", || ask(TOTALS).contains(&totals(0..100)));
    assert_mentions(&first.fails(&["query", TOTALS, "--token", TOKEN]), "certificate");
}

#[test]
fn kafka_is_reached_over_tls_and_sasl_and_a_missing_permission_is_named() {
    let mut site = Site::embedded();
    let ([ca, certificate, key], port) = (site.certificates(), free_port());
    site.file("keystore.pem", &[key, certificate].map(|path| std::fs::read_to_string(path).unwrap()).concat());
    let settings = format!(
        "listeners={{listeners}},SASL_SSL://localhost:{port}
         listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL
         sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-512
         listener.name.sasl_ssl.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required user_owner=\"plain-hunter2\";
         listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;
         ssl.keystore.type=PEM
         ssl.keystore.location={}
         authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
         super.users=User:ANONYMOUS;User:owner",
        site.path("keystore.pem").display()
    );
    let brokers = Brokers::start(1, &settings, &["--add-scram", "SCRAM-SHA-512=[name=guest,password=scram-hunter2]"]);
    let allow = |rights: &str| {
        let mut command = brokers.java("org.apache.kafka.tools.AclCommand");
        command.args(["--bootstrap-server", &brokers.addresses(), "--add", "--allow-principal", "User:guest"]);
        assert!(
            command.args(rights.split(' ')).stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap().success()
        );
    };
    site.brokers = Some(format!("localhost:{port}"));
    let login = |file, mechanism, user, password| {
        let lines = format!(
            "security.protocol=sasl_ssl\nssl.ca.location={ca}\nsasl.mechanism={mechanism}\nsasl.username={user}\nsasl.password={password}"
        );
        ["--kafka-config", site.file(file, &lines)]
    };
    let (owner, guest) =
        (login("owner", "PLAIN", "owner", "plain-hunter2"), login("guest", "SCRAM-SHA-512", "guest", "scram-hunter2"));
    let printed = std::cell::RefCell::new(String::new());
    let call = |code, command: &[&str], login: [&str; 2]| {
        let ended = site.exits(code, &[command, &login].concat());
        printed.borrow_mut().extend([ended.stdout.as_str(), &ended.stderr]);
        ended.stdout + &ended.stderr
    };
    call(0, &["produce", &site.topic, site.file("sales.json", &sales(0..100).join("\n"))], owner);
    let run = ["run", site.file("p.sql", SALES), "--until-end"];
    assert_mentions(&call(1, &run, login("wrong", "PLAIN", "owner", "wrong-hunter2")), "Authentication failed");

    allow(&format!("--operation Read --topic {}", site.topic));
    let refusal = call(1, &run, guest);
    assert!(
        refusal.contains(&format!("{}-rekap-catalog", site.topic)) && refusal.contains("--standalone"),
        "{refusal}"
    );
    call(0, &[&run[..], &["--standalone"]].concat(), guest);

    // These are the rights that the manual lists.
    let prefixed = |what| format!("--resource-pattern-type prefixed --{what} {}-rekap-", site.topic);
    allow(&format!(
        "--operation Create --operation Read --operation Write --operation Alter --operation DescribeConfigs {}",
        prefixed("topic")
    ));
    assert_mentions(&call(1, &run, guest), &format!("transactional id {}-rekap-", site.topic));
    allow(&format!("--operation Write {}", prefixed("transactional-id")));
    assert_mentions(&call(1, &run, guest), &format!("consumer group {}", site.topic));
    allow(&format!("--operation Read --group {}", site.topic));
    call(0, &run, guest);
    assert_mentions(&call(0, &["query", TOTALS, "--format", "csv"], owner), &totals(0..100));
    call(0, &["status", "--json"], guest);
    assert_no_secret(&site, &printed.borrow());
}

#[test]
fn a_mistyped_setting_does_not_show_its_secret() {
    let site = Site::kafka();
    for mistake in [
        ["-X", "sasl.password: hunter2=="],
        ["-X", "security.protocol=sasl_plaintext,sasl.password=hunter2"],
        ["-X", "debug=all,hunter2"],
    ] {
        assert!(!site.fails(&[&["consume", "t"], &mistake[..]].concat()).contains("hunter2"));
    }
    assert!(!site.fails(&["status", "--url", "http://me:hunter2@127.0.0.1"]).contains("hunter2"));
}
