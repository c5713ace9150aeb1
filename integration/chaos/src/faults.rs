//! The faults, and what is asked of the other workers during each.

use std::time::Duration;

use actix_mesh::{BoxError, Cause, Error, Proc, Rejection};
use tokio::time::sleep;

use crate::{
    Options,
    cluster::{Cluster, Member, SEATS, expect},
    network::Damage,
    worker::{Mourn, Pass, Probe, Stall, Trouble},
};

/// One fault in this many is a silence, which takes the whole liveness limit.
const SILENCE_EVERY: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    Kill,
    Restart,
    /// A suspension that outlasts the liveness limit.
    Silence,
    Suspension,
    Stall,
    Partition,
    Reset,
    /// A partition of every proc from every other, which spares only verbs and shared memory.
    Blackout,
    LinkCut,
    LinkLoss,
}

/// Deals faults from a shuffled deck, so that even a short run has every kind.
pub struct Dealer {
    kinds: Vec<Fault>,
    deck: Vec<Fault>,
    dealt: usize,
    /// TCP may still be backing off, which would delay a verdict.
    is_network_shaken: bool,
    /// A proc with another secret.
    stranger: Proc,
}

impl Dealer {
    pub async fn new(options: &Options) -> Result<Self, BoxError> {
        use Fault::*;
        let mut kinds = vec![
            Kill, Kill, Restart, Suspension, Suspension, Suspension, Stall,
        ];
        if options.network {
            kinds.extend([Partition, Partition, Reset, Reset]);
        }
        if options.guest {
            kinds.extend([Blackout, LinkCut, LinkCut, LinkLoss]);
        }
        let stranger = Proc::builder()
            .secret("not the workers' secret")
            .start()
            .await?;
        Ok(Self {
            kinds,
            deck: Vec::new(),
            dealt: 0,
            is_network_shaken: false,
            stranger,
        })
    }

    /// Causes the next fault, and lets it end. The workers in the first `spared` seats are never ended.
    pub async fn deal(&mut self, cluster: &mut Cluster, spared: usize) -> Result<(), BoxError> {
        if self.deck.is_empty() {
            self.deck.clone_from(&self.kinds);
            cluster.random.shuffle(&mut self.deck);
        }
        self.dealt += 1;
        let from_deck = if self.dealt % SILENCE_EVERY == SILENCE_EVERY / 2 {
            None
        } else {
            self.deck.pop()
        };
        let fault = from_deck.unwrap_or(Fault::Silence);
        let is_fatal = matches!(fault, Fault::Kill | Fault::Restart | Fault::Silence);
        let seat = cluster
            .random
            .usize(if is_fatal { spared } else { 0 }..SEATS);
        let length = Duration::from_millis(cluster.random.u64(10..100)) * cluster.slowness().min(5);
        let victim = cluster.members[seat].clone();

        self.knock(&victim).await?;
        if is_fatal {
            // Its end must not hide a call or an op that would never have ended.
            let is_shaken = std::mem::take(&mut self.is_network_shaken);
            cluster
                .settle(&cluster.members[if is_shaken { 0..SEATS } else { seat..seat + 1 }])
                .await?;
        }
        cluster.puts.begin(&cluster.workers());
        sleep(length / 2).await;
        cluster.debrief().await?;
        let done = match fault {
            _ if is_fatal => end(cluster, fault, seat, length).await,
            Fault::Suspension => suspend(cluster, &victim, length).await,
            Fault::Stall => stall(cluster, &victim).await,
            _ => {
                self.is_network_shaken = true;
                damage(cluster, fault, &victim, length).await
            }
        };
        let done = async {
            done?;
            cluster.puts.finish(&mut cluster.checker).await?;
            cluster.land_a_put().await
        };
        done.await.map_err(|error: BoxError| {
            format!("fault {} ({fault:?} of {}): {error}", self.dealt, victim.id)
        })?;
        cluster.checker.count(format!("faults: {fault:?}"));
        Ok(())
    }

    async fn knock(&self, victim: &Member) -> Result<(), BoxError> {
        match self.stranger.connect(victim.id.address()).await {
            Err(Error::Rejected {
                reason: Rejection::WrongSecret,
                ..
            }) => Ok(()),
            other => Err(format!("M4 is broken: a proc with another secret got {other:?}").into()),
        }
    }
}

fn others<'a>(cluster: &'a Cluster, victim: &'a Member) -> impl Iterator<Item = &'a Member> {
    cluster
        .members
        .iter()
        .filter(|member| member.id != victim.id)
}

async fn probe(cluster: &Cluster, victim: &Member, trouble: Trouble) -> Result<(), BoxError> {
    let otherwise = match trouble {
        Trouble::Unreachable => {
            "M2, R5 or R6 is broken: a deadline or an update waits for an unreachable peer"
        }
        Trouble::Stalled => "M2 or R2 is broken: a deadline or a transfer waits for a busy actor",
    };
    let probes = others(cluster, victim)
        .map(|member| member.worker.send(Probe(trouble, victim.fixtures.clone())));
    expect(otherwise, probes).await.map(drop)
}

async fn mourn(cluster: &Cluster, victim: &Member, was_silent: bool) -> Result<(), BoxError> {
    let mourn = || Mourn {
        theirs: victim.fixtures.clone(),
        was_silent,
    };
    let otherwise = "M2, M5 or R3 is broken: a death or a lost message is not reported, or a dead owner can be read";
    expect(
        otherwise,
        others(cluster, victim).map(|member| member.worker.send(mourn())),
    )
    .await
    .map(drop)
}

/// Ends a worker, and gives its seat to a new one.
async fn end(
    cluster: &mut Cluster,
    fault: Fault,
    seat: usize,
    length: Duration,
) -> Result<(), BoxError> {
    let victim = cluster.members[seat].clone();
    cluster.checker.doom(victim.id, fault == Fault::Restart);
    match fault {
        Fault::Kill => victim.process.kill(),
        Fault::Silence => {
            victim.process.suspend().await;
            mourn(cluster, &victim, true).await?;
            // It comes back, to find that the verdict is final, unless its owner has already killed it.
            if victim.process.exists() {
                victim.process.resume();
            }
            sleep(length).await;
        }
        _ => {}
    }
    let causes = victim.procs.stop().await;
    if fault == Fault::Restart && causes.values() != [Cause::ShutDown] {
        return Err(format!("a worker that was told to stop ended as {causes:?}").into());
    }
    mourn(cluster, &victim, false).await?;
    for (other, member) in cluster.members.iter().enumerate() {
        if member.daemon.is_running() != (other != seat) {
            return Err("M8 is broken: a proc's own processes, and no others, end with it".into());
        }
    }
    // The successor makes none of the puts that are under way, so they must be from before its time.
    cluster.puts.finish(&mut cluster.checker).await?;
    cluster.members[seat] = cluster.spawn().await?;
    cluster.debrief().await.map(drop)
}

async fn suspend(cluster: &Cluster, victim: &Member, length: Duration) -> Result<(), BoxError> {
    victim.process.suspend().await;
    let (probed, ()) = tokio::join!(probe(cluster, victim, Trouble::Unreachable), sleep(length));
    victim.process.resume();
    probed
}

async fn stall(cluster: &Cluster, victim: &Member) -> Result<(), BoxError> {
    let pass = || {
        expect(
            "M3 is broken: a busy actor holds up another",
            [victim.gate.send(Pass)],
        )
    };
    victim.worker.do_send(Stall);
    pass().await?;
    let probed = probe(cluster, victim, Trouble::Stalled).await;
    pass().await.and(probed)
}

async fn damage(
    cluster: &mut Cluster,
    fault: Fault,
    victim: &Member,
    length: Duration,
) -> Result<(), BoxError> {
    let (port, link) = (
        victim.id.address().port(),
        format!("roce{}", cluster.random.u8(..4)),
    );
    let damage = match fault {
        Fault::Partition => Damage::partition(port),
        Fault::Reset => Damage::reset(port),
        Fault::Blackout => Damage::black_out("lo"),
        Fault::LinkCut => Damage::cut(&link),
        _ => Damage::black_out(&link),
    }?;
    // In a blackout no probe would arrive.
    let probed = async {
        if fault == Fault::Blackout {
            Ok(())
        } else {
            probe(cluster, victim, Trouble::Unreachable).await
        }
    };
    let (probed, ()) = tokio::join!(probed, sleep(length));
    damage.heal().and(probed)
}
