//! The faults, and what is asked of the other workers during each.

use std::time::Duration;

use actix_mesh::{BoxError, Cause, Error, Proc, Rejection};
use tokio::time::sleep;

use crate::{
    cluster::{Cluster, Member, expect},
    history::RANKS,
    network::Damage,
    options::Options,
    worker::{Condition, ConfirmGone, Pass, Probe, Stall},
};

/// One fault in this many is a silence, which takes the whole liveness limit.
const SILENCE_EVERY: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    Kill,
    /// An orderly stop, after which a new worker takes the rank.
    Restart,
    /// A suspension that outlasts the liveness limit.
    Silence,
    /// A short one.
    Suspension,
    /// The worker's thread is blocked, while the rest of its proc runs.
    Stall,
    /// The packets to and from one proc's port are dropped.
    Partition,
    /// The connections to one proc are reset.
    Reset,
    /// A partition of every proc from every other, which spares only verbs and shared memory.
    Blackout,
    /// A verbs link goes down, and its ports report that.
    LinkCut,
    /// A verbs link drops every packet, and nothing reports that.
    LinkLoss,
}

impl Fault {
    /// Whether it ends its victim.
    fn is_fatal(self) -> bool {
        matches!(self, Self::Kill | Self::Restart | Self::Silence)
    }
}

/// Draws faults from a shuffled deck, so that even a short run has every kind.
pub struct Injector {
    /// A full deck.
    kinds: Vec<Fault>,
    /// What is left of it.
    deck: Vec<Fault>,
    injected: usize,
    /// TCP may still be backing off, which would delay a verdict.
    is_network_shaken: bool,
    /// A proc with another secret.
    stranger: Proc,
}

impl Injector {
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
            injected: 0,
            is_network_shaken: false,
            stranger,
        })
    }

    /// Causes the next fault, and lets it end. The first `spared` ranks are never ended.
    pub async fn inject(&mut self, cluster: &mut Cluster, spared: usize) -> Result<(), BoxError> {
        let fault = self.draw(&mut cluster.random);
        let first_rank = if fault.is_fatal() { spared } else { 0 };
        let rank = cluster.random.usize(first_rank..RANKS);
        let length = Duration::from_millis(cluster.random.u64(10..100)) * cluster.slowness().min(5);
        let victim = cluster.members[rank].clone();

        self.check_stranger_is_rejected(&victim).await?;

        // The victim's end must not hide a call or an op that would never have ended.
        if fault.is_fatal() {
            let was_shaken = std::mem::take(&mut self.is_network_shaken);
            let ranks = if was_shaken { 0..RANKS } else { rank..rank + 1 };
            cluster.settle(&cluster.members[ranks]).await?;
        }

        // The fault is to come in the midst of the puts.
        cluster.puts.begin(&cluster.workers());
        sleep(length / 2).await;
        cluster.check_histories().await?;

        if let Err(error) = self.cause_and_recover(cluster, fault, rank, length).await {
            let number = self.injected;
            return Err(format!("fault {number} ({fault:?} of {}): {error}", victim.id).into());
        }
        cluster.checker.count(format!("faults: {fault:?}"));
        Ok(())
    }

    fn draw(&mut self, random: &mut fastrand::Rng) -> Fault {
        if self.deck.is_empty() {
            self.deck.clone_from(&self.kinds);
            random.shuffle(&mut self.deck);
        }

        self.injected += 1;
        if self.injected % SILENCE_EVERY == SILENCE_EVERY / 2 {
            return Fault::Silence;
        }
        self.deck.pop().expect("it was refilled")
    }

    async fn cause_and_recover(
        &mut self,
        cluster: &mut Cluster,
        fault: Fault,
        rank: usize,
        length: Duration,
    ) -> Result<(), BoxError> {
        let victim = cluster.members[rank].clone();

        match fault {
            _ if fault.is_fatal() => replace(cluster, fault, rank, length).await?,
            Fault::Suspension => suspend(cluster, &victim, length).await?,
            Fault::Stall => stall(cluster, &victim).await?,
            _ => {
                self.is_network_shaken = true;
                damage(cluster, fault, &victim, length).await?;
            }
        }

        cluster.puts.finish(&mut cluster.checker).await?;
        cluster.land_a_put().await
    }

    async fn check_stranger_is_rejected(&self, victim: &Member) -> Result<(), BoxError> {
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

/// Has the other workers show that they can go on while the victim is in this condition.
async fn probe(cluster: &Cluster, victim: &Member, condition: Condition) -> Result<(), BoxError> {
    let otherwise = match condition {
        Condition::Unreachable => {
            "M2, R5 or R6 is broken: a deadline or an update waits for an unreachable peer"
        }
        Condition::Stalled => "M2 or R2 is broken: a deadline or a transfer waits for a busy actor",
    };

    let probe = || Probe {
        condition,
        theirs: victim.fixtures.clone(),
    };
    let probes = others(cluster, victim).map(|member| member.worker.send(probe()));
    expect(otherwise, probes).await?;
    Ok(())
}

/// Has the other workers wait until they are told that the victim is gone.
async fn confirm_gone(
    cluster: &Cluster,
    victim: &Member,
    was_silent: bool,
) -> Result<(), BoxError> {
    let otherwise = "M2, M5 or R3 is broken: a death or a lost message is not reported, \
                     or a dead owner can be read";

    let confirm = || ConfirmGone {
        theirs: victim.fixtures.clone(),
        was_silent,
    };
    let confirmations = others(cluster, victim).map(|member| member.worker.send(confirm()));
    expect(otherwise, confirmations).await?;
    Ok(())
}

/// Ends a worker, and gives its rank to a new one.
async fn replace(
    cluster: &mut Cluster,
    fault: Fault,
    rank: usize,
    length: Duration,
) -> Result<(), BoxError> {
    let victim = cluster.members[rank].clone();
    cluster
        .checker
        .expect_end(victim.id, fault == Fault::Restart);

    match fault {
        Fault::Kill => victim.process.kill(),
        Fault::Silence => {
            victim.process.suspend().await;
            confirm_gone(cluster, &victim, true).await?;

            // It comes back, unless its owner has already killed it. Its subscribers may reconnect,
            // but its messages go to the old ids, for which the verdict is final.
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

    confirm_gone(cluster, &victim, false).await?;

    for (other, member) in cluster.members.iter().enumerate() {
        if member.daemon.is_running() != (other != rank) {
            return Err("M8 is broken: a proc's own processes, and no others, end with it".into());
        }
    }

    // The successor makes none of the puts that are under way, so they must be from before its
    // time.
    cluster.puts.finish(&mut cluster.checker).await?;
    cluster.members[rank] = cluster.spawn().await?;
    cluster.check_histories().await?;
    Ok(())
}

async fn suspend(cluster: &Cluster, victim: &Member, length: Duration) -> Result<(), BoxError> {
    victim.process.suspend().await;
    let (probed, ()) = tokio::join!(
        probe(cluster, victim, Condition::Unreachable),
        sleep(length)
    );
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

    let probed = probe(cluster, victim, Condition::Stalled).await;
    pass().await.and(probed)
}

/// Breaks the network for `length`, and until the probes have answered.
async fn damage(
    cluster: &mut Cluster,
    fault: Fault,
    victim: &Member,
    length: Duration,
) -> Result<(), BoxError> {
    let port = victim.id.address().port();
    let link = format!("roce{}", cluster.random.u8(..4));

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
            return Ok(());
        }
        probe(cluster, victim, Condition::Unreachable).await
    };
    let (probed, ()) = tokio::join!(probed, sleep(length));
    damage.heal().and(probed)
}
