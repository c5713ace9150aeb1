//! The guest's two links, and procs at their ends.

use std::{fs, process::Command};

use actix_mesh_integration::{
    data::Kind,
    process::eventually,
    rig::{Rig, Setup, builder, spawn_owner},
};
use actix_rdma::{Rdma, Transport};

/// Keeps these tests from touching the network of any other machine.
fn check_in_guest() {
    assert!(
        std::env::var_os("ACTIX_TEST_GUEST").is_some(),
        "run this through integration/softroce/test"
    );
}

pub fn output(command: &str) -> String {
    check_in_guest();
    let mut words = command.split(' ');
    let output = Command::new(words.next().unwrap())
        .args(words)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{command}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// A link, by the number of its near end. The owner is at the next.
#[derive(Clone, Copy)]
pub struct Link(usize);

pub const FIRST: Link = Link(0);
pub const SECOND: Link = Link(2);

impl Link {
    fn ends(self) -> [usize; 2] {
        [self.0, self.0 + 1]
    }

    /// The bytes that have crossed it, either way.
    pub fn bytes(self) -> usize {
        let count = |end| {
            fs::read_to_string(format!("/sys/class/net/roce{end}/statistics/rx_bytes")).unwrap()
        };
        self.ends()
            .iter()
            .map(|end| count(end).trim().parse::<usize>().unwrap())
            .sum()
    }

    fn set_up(self, up: bool) {
        check_in_guest();
        fs::write(
            format!("/sys/class/net/roce{}/flags", self.0),
            if up { "0x1003" } else { "0x1002" },
        )
        .unwrap();
    }

    /// Takes it down, which both ends' ports report.
    pub fn cut(self) -> Cut {
        self.set_up(false);
        Cut(self)
    }

    fn impair(self, verb: &str, how: &str) {
        for end in self.ends() {
            output(&format!(
                "tc qdisc {verb} dev roce{end} root netem limit 100000 {how}"
            ));
        }
    }

    /// Makes it drop packets both ways, which no port reports.
    pub fn lose(self, percent: u32) -> Impaired {
        self.impair("add", &format!("loss {percent}%"));
        Impaired(self)
    }

    pub fn delay(self, milliseconds: u32) -> Impaired {
        self.impair("add", &format!("delay {milliseconds}ms"));
        Impaired(self)
    }
}

/// Mends the link when dropped.
pub struct Cut(Link);

impl Drop for Cut {
    fn drop(&mut self) {
        self.0.set_up(true);
    }
}

/// Mends the link when dropped.
pub struct Impaired(Link);

impl Impaired {
    /// The number after `label` in the queues' statistics, summed over both ends.
    fn count(&self, label: &str) -> usize {
        let count = |end| {
            let statistics = output(&format!("tc -s qdisc show dev roce{end}"));
            let after = statistics.split_once(label).unwrap().1;
            after
                .split(|c: char| !c.is_ascii_digit())
                .next()
                .unwrap()
                .parse::<usize>()
                .unwrap()
        };
        self.0.ends().map(count).iter().sum()
    }

    pub fn dropped(&self) -> usize {
        self.count("dropped ")
    }

    pub fn is_empty(&self) -> bool {
        self.count("backlog ") == 0
    }

    /// Packets that are held already stay held.
    pub fn spare_new_packets(&self) {
        self.0.impair("change", "delay 0ms");
    }
}

impl Drop for Impaired {
    fn drop(&mut self) {
        for end in self.0.ends() {
            output(&format!("tc qdisc del dev roce{end} root"));
        }
    }
}

/// Waits until every port is up with its IPv4 address, as an earlier test may have only just left them.
pub async fn links_settled() {
    let is_ready = |port: &actix_rdma::DevicePort| {
        port.active && port.default_gid().is_some_and(|gid| gid.address.is_ipv4())
    };
    eventually("four ports were up", async || {
        actix_rdma::devices()
            .iter()
            .filter(|port| is_ready(port))
            .count()
            == 4
    })
    .await;
}

/// A proc and an owner at the two ends of `links`. Spawned procs take their settings from the environment.
pub async fn rig(links: &[Link], transports: &[Transport]) -> Rig {
    let _ = builder(Rdma::default()).enter();
    check_in_guest();
    links_settled().await;
    let [near, far] = [0, 1].map(|end| {
        links
            .iter()
            .map(|link| format!("rxe{}", link.ends()[end]))
            .collect::<Vec<_>>()
    });
    let proc = builder(
        Rdma::default()
            .transports(transports.to_vec())
            .devices(near),
    )
    .start()
    .await
    .unwrap();
    let owner = spawn_owner(&proc, &[("ACTIX_RDMA_DEVICES", &far.join(","))]).await;
    Rig {
        setup: Setup::new(Transport::Verbs, Kind::Foreign),
        rdma: Rdma::of(&proc).unwrap(),
        proc,
        owner,
    }
}
