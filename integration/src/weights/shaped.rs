//! Weight sync between hosts that are network namespaces, each behind a slow link. It needs root.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use actix_mesh::{BoxError, ProcBuilder, RemoteAddr};
use actix_rdma::{Rdma, Transport};
use actix_tensor_store::{Feed, Publisher};
use futures_util::future::try_join_all;

use super::{
    Model, checksums,
    member::{Checksums, Member, Pull, Subscribe},
    perturb, set_step,
};
use crate::process::PATIENCE;

pub const GENERATORS: usize = 8;
pub const RATE: &str = "500mbit";

/// One sync to some of the generators.
#[derive(Debug, Clone, Copy)]
pub struct Sync {
    pub time: Duration,
    /// What left the trainer's network interface, headers and messages too.
    pub sent: usize,
}

/// A dense sync to one generator, then to all, and then a sync of 2% of the elements to one.
pub type Round = [Sync; 3];

/// Runs this program again with `arguments`, once on each host. There, on the trainer's host, it gives what was
/// measured; here it gives `None`, once they have all ended well.
pub async fn measure(
    builder: ProcBuilder,
    arguments: &[&str],
    model: &Model,
    rounds: usize,
) -> Result<Option<Vec<Round>>, BoxError> {
    if std::env::var_os("SHAPED_HOST").is_none() {
        let mut hosts = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/shaped-hosts"));
        let status = hosts
            .args([&(GENERATORS + 1).to_string(), RATE])
            .arg(std::env::current_exe()?)
            .args(arguments)
            .status()?;
        return if status.success() {
            Ok(None)
        } else {
            Err(format!("the shaped hosts failed: {status}").into())
        };
    }
    let (proc, workers) = builder.lead(GENERATORS).await?;
    let (tensors, feed) = (
        model.at(&Rdma::of(&proc)?, 0),
        Feed::start(&proc, "feed").await?,
    );
    let publisher = Publisher::builder(&feed)
        .deltas(true)
        .start(&proc, &tensors)
        .await?;
    let generators = workers
        .spawn::<Member>("member", &(model.clone(), 0))
        .await?;
    generators
        .call(&Subscribe {
            feed,
            relay_patience: Some(PATIENCE),
        })
        .await
        .transpose()?
        .transpose()?;

    let sync = async |generators: &[RemoteAddr<Member>]| {
        let (version, before, start) = (publisher.publish().await?, bytes_sent()?, Instant::now());
        let pulls = try_join_all(
            generators
                .iter()
                .map(|generator| generator.send(Pull { next: false })),
        )
        .await?;
        let sync = Sync {
            time: start.elapsed(),
            sent: bytes_sent()? - before,
        };
        for (generator, pulled) in generators.iter().zip(pulls) {
            let pulled = pulled?;
            assert_eq!(
                (pulled.version(), pulled.transports()),
                (version, &[Transport::Tcp][..])
            );
            assert_eq!(generator.send(Checksums {}).await?, checksums(&tensors));
        }
        Ok::<_, BoxError>(sync)
    };
    let (all, mut measured) = (generators.values(), Vec::new());
    for round in 0..rounds as u64 {
        set_step(&tensors, 2 * round + 1);
        let to_one = sync(&all[..1]).await?;
        set_step(&tensors, 2 * round + 2);
        let to_all = sync(all).await?;
        perturb(&tensors, 2, round);
        measured.push([to_one, to_all, sync(&all[..1]).await?]);
    }
    proc.stop().await;
    Ok(Some(measured))
}

fn bytes_sent() -> Result<usize, BoxError> {
    Ok(
        std::fs::read_to_string("/sys/class/net/eth0/statistics/tx_bytes")?
            .trim()
            .parse()?,
    )
}
