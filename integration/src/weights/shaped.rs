//! Weight sync between hosts that are network namespaces, each behind a slow link. It needs root.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use actix_mesh::{BoxError, ProcBuilder, RemoteAddr};
use actix_rdma::{Rdma, Transport};
use actix_tensor_store::{Feed, Publisher, StateDict};
use futures_util::future::try_join_all;

use super::{
    Model, checksums,
    member::{Checksums, Member, Pull, Subscribe},
    perturb, set_step,
};
use crate::process::PATIENCE;

/// The generators' hosts, beside which the trainer has one.
#[derive(Debug, Clone, Copy)]
pub struct Hosts {
    pub generators: usize,
    /// Each host's link, as `tc` takes it.
    pub rate: &'static str,
}

impl Hosts {
    /// Few enough for a chain.
    pub const EIGHT: Self = Self {
        generators: 8,
        rate: "500mbit",
    };
    /// Enough for trees. The links are slow, since all of them share the machine's cores.
    pub const THIRTY_TWO: Self = Self {
        generators: 32,
        rate: "50mbit",
    };

    /// This process's host, of which the trainer's is 0. `None` unless [`run`](Self::run) has
    /// started it.
    pub fn own() -> Option<usize> {
        std::env::var("SHAPED_HOST").ok()?.parse().ok()
    }

    /// Runs this program again with `arguments`, once on each host.
    pub fn run(self, arguments: &[&str]) -> Result<(), BoxError> {
        let status = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/shaped-hosts"))
            .args([&(self.generators + 1).to_string(), self.rate])
            .arg(std::env::current_exe()?)
            .args(arguments)
            .status()?;

        if !status.success() {
            return Err(format!("the shaped hosts failed: {status}").into());
        }
        Ok(())
    }
}

/// One sync to some of the generators.
#[derive(Debug, Clone, Copy)]
pub struct Sync {
    pub time: Duration,
    /// What left the trainer's network interface, headers and messages too.
    pub sent: usize,
}

/// A dense sync to one generator, then to all, and then a sync of 2% of the elements to one.
pub type Round = [Sync; 3];

/// Runs this program again with `arguments`, once on each host. There, on the trainer's host, it
/// gives what was measured; here it gives `None`, once they have all ended well.
pub async fn measure(
    builder: ProcBuilder,
    hosts: Hosts,
    arguments: &[&str],
    model: &Model,
    rounds: usize,
) -> Result<Option<Vec<Round>>, BoxError> {
    if Hosts::own().is_none() {
        hosts.run(arguments)?;
        return Ok(None);
    }

    let (proc, workers) = builder.lead(hosts.generators).await?;
    let tensors = model.at(&Rdma::of(&proc)?, 0);
    let feed = Feed::start(&proc, "feed").await?;
    let publisher = Publisher::builder(&feed)
        .deltas(true)
        .start(&proc, &tensors)
        .await?;

    let generators = workers
        .spawn::<Member>("member", &(model.clone(), 0))
        .await?;
    let subscribe = Subscribe {
        feed,
        relay_patience: Some(PATIENCE),
    };
    generators.call(&subscribe).await.transpose()?.transpose()?;

    let all = generators.values();
    let mut measured = Vec::new();
    for round in 0..rounds as u64 {
        set_step(&tensors, 2 * round + 1);
        let to_one = sync(&publisher, &tensors, &all[..1]).await?;

        set_step(&tensors, 2 * round + 2);
        let to_all = sync(&publisher, &tensors, all).await?;

        perturb(&tensors, 2, round);
        let delta_to_one = sync(&publisher, &tensors, &all[..1]).await?;

        measured.push([to_one, to_all, delta_to_one]);
    }

    proc.stop().await;
    Ok(Some(measured))
}

/// Publishes the tensors, times the generators' pulls, and checks what they got.
async fn sync(
    publisher: &Publisher,
    tensors: &StateDict,
    generators: &[RemoteAddr<Member>],
) -> Result<Sync, BoxError> {
    let version = publisher.publish().await?;

    let sent_before = bytes_sent()?;
    let start = Instant::now();
    let pulls = generators
        .iter()
        .map(|generator| generator.send(Pull { next: false }));
    let pulls = try_join_all(pulls).await?;
    let sync = Sync {
        time: start.elapsed(),
        sent: bytes_sent()? - sent_before,
    };

    for (generator, pulled) in generators.iter().zip(pulls) {
        let pulled = pulled?;
        assert_eq!(pulled.version(), version);
        assert_eq!(pulled.transports(), [Transport::Tcp]);
        assert_eq!(generator.send(Checksums {}).await?, checksums(tensors));
    }
    Ok(sync)
}

/// All that this host's network interface has sent.
fn bytes_sent() -> Result<usize, BoxError> {
    let count = std::fs::read_to_string("/sys/class/net/eth0/statistics/tx_bytes")?;
    Ok(count.trim().parse()?)
}
