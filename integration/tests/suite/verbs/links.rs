//! Striping, and links that fail.

use std::time::Duration;

use actix_mesh_integration::{
    data::{checksum, fill},
    owner::Revoke,
    process::{PATIENCE, eventually},
    rig::Rig,
};
use actix_rdma::{Batch, ErrorKind, Handle, Region, Transport};

use super::guest::{FIRST, Link, SECOND, links_settled, rig};

const VERBS: &[Transport] = &[Transport::Verbs];
const OR_TCP: &[Transport] = &[Transport::Verbs, Transport::Tcp];

/// An owner's writable memory, and local memory of its size.
struct Ends<'a> {
    rig: &'a Rig,
    remote: Handle,
    local: Region,
}

impl<'a> Ends<'a> {
    async fn new(rig: &'a Rig, len: usize) -> Self {
        Self {
            rig,
            remote: rig.expose(len, 1, true).await,
            local: rig.local(len, 2),
        }
    }

    /// Moves bytes that the other end doesn't have yet, with `meanwhile` running beside it, and checks them.
    async fn transfer<T>(
        &self,
        write: bool,
        meanwhile: impl Future<Output = T>,
    ) -> (Transport, Option<T>) {
        let Self { rig, remote, local } = self;
        fill(local, fastrand::u64(..));
        let op = if write {
            rig.rdma.write(remote, local.clone())
        } else {
            rig.rdma.read(remote, local.clone())
        };
        let expected = if write {
            checksum(local)
        } else {
            rig.remote_checksum(remote).await
        };
        let mut op = std::pin::pin!(op.timeout(Duration::from_secs(600)).start());
        let (done, output) = tokio::select! {
            done = &mut op => (done, None),
            output = meanwhile => (op.await, Some(output)),
        };
        let transport = done.unwrap().1.transport();
        assert_eq!(
            [checksum(local), rig.remote_checksum(remote).await],
            [expected; 2]
        );
        (transport, output)
    }

    /// Reads until verbs takes a fair share over each of `links`.
    async fn until_carried_by(&self, links: &[Link]) {
        eventually("verbs used every link", async || {
            // The procs learn that a link is back some time after the kernel does.
            let probe = self.rig.rdma.transport_to(&self.remote).await;
            if probe.is_err_and(|error| matches!(error.kind(), ErrorKind::NoTransport(_))) {
                return false;
            }
            let before: Vec<_> = links.iter().map(|link| link.bytes()).collect();
            let is_fair = |(link, before): (&Link, usize)| {
                link.bytes() - before >= self.local.len() / links.len()
            };
            self.transfer(false, async {}).await.0 == Transport::Verbs
                && links.iter().zip(before).all(is_fair)
        })
        .await;
    }

    /// Cuts the last of `links` during a transfer. A transfer that outruns the cut is tried again.
    async fn cut_midway(&self, links: &[Link], write: bool) -> Transport {
        let (victim, share) = (links[links.len() - 1], self.local.len() / links.len());
        for _ in 0..20 {
            self.until_carried_by(links).await;
            let before = victim.bytes();
            let cut = async {
                eventually("the link was in use", async || {
                    victim.bytes() > before + share / 16
                })
                .await;
                victim.cut()
            };
            let (transport, cut) = self.transfer(write, cut).await;
            let was_midway = cut.is_some() && victim.bytes() < before + share;
            drop(cut);
            links_settled().await;
            if was_midway {
                return transport;
            }
        }
        panic!("no link was cut midway");
    }
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn a_transfer_uses_both_links_and_survives_losing_one() {
    let rig = rig(&[FIRST, SECOND], VERBS).await;
    let ends = Ends::new(&rig, 24 << 20).await;
    for write in [false, true] {
        assert_eq!(
            ends.cut_midway(&[FIRST, SECOND], write).await,
            Transport::Verbs
        );
    }
    Ends::new(&rig, 1 << 20)
        .await
        .until_carried_by(&[FIRST, SECOND])
        .await;
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn tcp_finishes_what_a_lost_link_began_and_verbs_comes_back() {
    let rig = rig(&[SECOND], OR_TCP).await;
    assert_eq!(
        Ends::new(&rig, 12 << 20)
            .await
            .cut_midway(&[SECOND], true)
            .await,
        Transport::Tcp
    );
    Ends::new(&rig, 1 << 20)
        .await
        .until_carried_by(&[SECOND])
        .await;
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn a_link_that_goes_silent_is_left_and_tried_again() {
    let rig = rig(&[FIRST, SECOND], VERBS).await;
    let ends = Ends::new(&rig, 1 << 20).await;
    ends.until_carried_by(&[FIRST, SECOND]).await;
    let loss = SECOND.lose(100);
    assert_eq!(ends.transfer(true, async {}).await.0, Transport::Verbs);
    assert!(loss.dropped() > 0);
    drop(loss);
    ends.until_carried_by(&[FIRST, SECOND]).await;
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn a_batch_that_is_run_again_follows_cut_links_and_revocations() {
    let rig = rig(&[FIRST, SECOND], VERBS).await;
    let (remotes, mut batch) = (rig.expose_all(&[3000; 4], 1, true).await, Batch::new());
    let locals: Vec<_> = remotes.iter().map(|_| rig.local(3000, 0)).collect();
    remotes
        .iter()
        .zip(&locals)
        .for_each(|(remote, local)| _ = batch.write(remote, local).unwrap());
    let run_again = async |revoked: Option<usize>| {
        for _ in 0..4 {
            locals
                .iter()
                .for_each(|local| fill(local, fastrand::u64(..)));
            let report = rig
                .rdma
                .run(&batch)
                .timeout(PATIENCE)
                .await
                .unwrap_or_else(|failed| failed.report);
            for (index, outcome) in report.outcomes().enumerate() {
                let is_revoked = revoked == Some(index);
                assert_eq!(
                    outcome.err().map(|error| error.kind()),
                    is_revoked.then_some(&ErrorKind::Revoked)
                );
                assert_eq!(
                    rig.remote_checksum(&remotes[index]).await != checksum(&locals[index]),
                    is_revoked
                );
            }
        }
    };
    run_again(None).await;
    let _cut = SECOND.cut();
    run_again(None).await;
    rig.owner
        .send(Revoke {
            handle: remotes[1].clone(),
            limit: PATIENCE,
        })
        .await
        .unwrap()
        .unwrap();
    run_again(Some(1)).await;
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn with_no_link_a_forced_op_ends_and_says_why() {
    let rig = rig(&[SECOND], VERBS).await;
    let ends = Ends::new(&rig, 4096).await;
    ends.until_carried_by(&[SECOND]).await;
    let cut = SECOND.cut();
    let error = rig
        .rdma
        .read(&ends.remote, ends.local.clone())
        .timeout(Duration::from_secs(600))
        .await
        .unwrap_err()
        .error;
    assert!(
        matches!(error.kind(), ErrorKind::NoTransport(reason) if reason.contains("rxe2:1") || reason.contains("rxe3:1")),
        "{error}"
    );
    drop(cut);
    links_settled().await;
    ends.until_carried_by(&[SECOND]).await;
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn packet_loss_changes_no_result() {
    let rig = rig(&[FIRST], VERBS).await;
    let (ends, loss) = (Ends::new(&rig, 2 << 20).await, FIRST.lose(1));
    for write in [false, true] {
        let before = loss.dropped();
        eventually("packets were dropped", async || {
            assert_eq!(ends.transfer(write, async {}).await.0, Transport::Verbs);
            loss.dropped() > before
        })
        .await;
    }
    println!("{} packets were dropped", loss.dropped());
}

/// The link holds the first write's packets back until after the second is under way.
#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn a_write_that_timed_out_never_lands_on_a_later_one() {
    let rig = rig(&[FIRST], VERBS).await;
    let ends = Ends::new(&rig, 20_000).await;
    eventually(
        "a write's packets were held past its deadline",
        async || {
            ends.transfer(true, async {}).await;
            let delay = FIRST.delay(2000);
            let early = rig
                .rdma
                .write(&ends.remote, rig.local(20_000, 3))
                .timeout(Duration::from_millis(200))
                .await;
            delay.spare_new_packets();
            let were_held = early.is_err() && !delay.is_empty();
            ends.transfer(true, async {}).await;
            eventually("the held packets were delivered", async || delay.is_empty()).await;
            assert_eq!(
                rig.remote_checksum(&ends.remote).await,
                checksum(&ends.local),
                "after {early:?}"
            );
            were_held
        },
    )
    .await;
}
