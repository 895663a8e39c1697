//! Kafka brokers of a test's own, which it can restart and secure.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;

use super::eventually;
use super::site::Process;

pub struct Brokers {
    folder: tempfile::TempDir,
    jars: String,
    pub ports: Vec<u16>,
    running: Vec<Option<Process>>,
}

pub fn free_port() -> u16 {
    // Below the ports that the system hands out, since a connection could take one while its owner restarts.
    std::iter::repeat_with(|| fastrand::u16(20_000..32_000))
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

impl Brokers {
    /// In `settings`, `{listeners}` stands for those that every broker has.
    pub fn start(count: usize, settings: &str, formatting: &[&str]) -> Brokers {
        let launcher = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/kafka/with-kafka");
        let jars = String::from_utf8(Command::new(launcher).arg("--jars").output().unwrap().stdout).unwrap();
        let [ports, controllers] = [(); 2].map(|()| (0..count).map(|_| free_port()).collect::<Vec<_>>());
        let running = (0..count).map(|_| None).collect();
        let mut brokers =
            Brokers { folder: tempfile::tempdir().unwrap(), jars: jars.trim().to_owned(), ports, running };
        let voters: Vec<_> =
            controllers.iter().enumerate().map(|(id, port)| format!("{id}@127.0.0.1:{port}")).collect();
        for (id, controller) in controllers.iter().enumerate() {
            let listeners = format!("PLAINTEXT://127.0.0.1:{},CONTROLLER://127.0.0.1:{controller}", brokers.ports[id]);
            let properties = format!(
                "process.roles=broker,controller
                 node.id={id}
                 controller.quorum.voters={}
                 controller.listener.names=CONTROLLER
                 listeners={listeners}
                 log.dirs={}
                 auto.create.topics.enable=false
                 broker.heartbeat.interval.ms=500
                 broker.session.timeout.ms=4000
                 group.initial.rebalance.delay.ms=0
                 group.min.session.timeout.ms=1000
                 log.cleaner.backoff.ms=500
                 log.cleaner.dedupe.buffer.size=8000000
                 offsets.topic.num.partitions=2
                 offsets.topic.replication.factor={count}
                 transaction.state.log.num.partitions=2
                 transaction.state.log.replication.factor={count}
                 transaction.state.log.min.isr={}
                 {}",
                voters.join(","),
                brokers.path(id, "data").display(),
                count.min(2),
                settings.replace("{listeners}", &listeners)
            );
            fs::write(brokers.path(id, "properties"), properties).unwrap();
            let mut format = brokers.java("kafka.tools.StorageTool");
            format
                .args(["format", "--cluster-id", "cmVrYXAtdGVzdC1rYWZrYQ", "--config"])
                .arg(brokers.path(id, "properties"));
            let formatted = format.args(formatting).output().unwrap();
            assert!(formatted.status.success(), "{}", String::from_utf8_lossy(&formatted.stderr));
            brokers.launch(id);
        }
        (0..count).for_each(|id| brokers.await_start(id));
        brokers
    }

    pub fn addresses(&self) -> String {
        self.ports.iter().map(|port| format!("127.0.0.1:{port}")).collect::<Vec<_>>().join(",")
    }

    fn path(&self, id: usize, name: &str) -> PathBuf {
        self.folder.path().join(format!("{id}.{name}"))
    }

    /// One of Kafka's own programs.
    pub fn java(&self, class: &str) -> Command {
        let mut java = Command::new("java");
        java.args([
            "-Xmx512m",
            "-XX:+UseSerialGC",
            "-XX:TieredStopAtLevel=1",
            "-cp",
            &format!("{}/*", self.jars),
            class,
        ]);
        java
    }

    pub fn kill(&mut self, id: usize) {
        self.running[id] = None;
    }

    pub fn launch(&mut self, id: usize) {
        let (log, mut java) = (File::create(self.path(id, "log")).unwrap(), self.java("kafka.Kafka"));
        let child = java.arg(self.path(id, "properties")).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        self.running[id] = Some(Process { child, url: String::new() });
    }

    pub fn await_start(&mut self, id: usize) {
        eventually("the broker starts", || {
            let log = fs::read_to_string(self.path(id, "log")).unwrap();
            assert!(self.running[id].as_mut().unwrap().child.try_wait().unwrap().is_none(), "{log}");
            log.contains("Kafka Server started")
        });
    }
}
