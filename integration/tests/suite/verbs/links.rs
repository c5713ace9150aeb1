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

    /// Moves bytes that the other end doesn't have yet, and checks them. Gives the transport that
    /// finished the op.
    async fn transfer(&self, write: bool) -> Transport {
        let (transport, _) = self.transfer_beside(write, async {}).await;
        transport
    }

    /// Like `transfer`, with `meanwhile` running beside the op. Its output is given too, if it ends
    /// first.
    async fn transfer_beside<T>(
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
        let (result, output) = tokio::select! {
            result = &mut op => (result, None),
            output = meanwhile => (op.await, Some(output)),
        };
        let (_, completion) = result.unwrap();

        assert_eq!(checksum(local), expected);
        assert_eq!(rig.remote_checksum(remote).await, expected);
        (completion.transport(), output)
    }

    /// Reads until verbs takes a fair share over each of `links`.
    async fn until_striped_over(&self, links: &[Link]) {
        let share = self.local.len() / links.len();

        eventually("verbs used every link", async || {
            // The procs learn that a link is back some time after the kernel does.
            let probe = self.rig.rdma.transport_to(&self.remote).await;
            if probe.is_err_and(|error| matches!(error.kind(), ErrorKind::NoTransport(_))) {
                return false;
            }

            let before: Vec<_> = links.iter().map(|link| link.bytes()).collect();
            let transport = self.transfer(false).await;

            let is_fair = |(link, before): (&Link, usize)| link.bytes() - before >= share;
            transport == Transport::Verbs && links.iter().zip(before).all(is_fair)
        })
        .await;
    }

    /// Cuts the last of `links` during a transfer. A transfer that outruns the cut is tried again.
    async fn cut_midway(&self, links: &[Link], write: bool) -> Transport {
        let victim = links[links.len() - 1];
        let share = self.local.len() / links.len();

        for _ in 0..20 {
            self.until_striped_over(links).await;

            let before = victim.bytes();
            let cutting = async {
                let is_in_use = async || victim.bytes() > before + share / 16;
                eventually("the link was in use", is_in_use).await;
                victim.cut()
            };
            let (transport, cut) = self.transfer_beside(write, cutting).await;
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

    let large = Ends::new(&rig, 24 << 20).await;
    for write in [false, true] {
        let transport = large.cut_midway(&[FIRST, SECOND], write).await;
        assert_eq!(transport, Transport::Verbs);
    }

    let small = Ends::new(&rig, 1 << 20).await;
    small.until_striped_over(&[FIRST, SECOND]).await;
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn tcp_finishes_what_a_lost_link_began_and_verbs_comes_back() {
    let rig = rig(&[SECOND], OR_TCP).await;

    let large = Ends::new(&rig, 12 << 20).await;
    assert_eq!(large.cut_midway(&[SECOND], true).await, Transport::Tcp);

    let small = Ends::new(&rig, 1 << 20).await;
    small.until_striped_over(&[SECOND]).await;
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn a_link_that_goes_silent_is_left_and_tried_again() {
    let rig = rig(&[FIRST, SECOND], VERBS).await;
    let ends = Ends::new(&rig, 1 << 20).await;
    ends.until_striped_over(&[FIRST, SECOND]).await;

    let loss = SECOND.lose(100);
    assert_eq!(ends.transfer(true).await, Transport::Verbs);
    assert!(loss.dropped() > 0);

    drop(loss);
    ends.until_striped_over(&[FIRST, SECOND]).await;
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn a_batch_that_is_run_again_follows_cut_links_and_revocations() {
    let rig = rig(&[FIRST, SECOND], VERBS).await;
    let remotes = rig.expose_all(&[3000; 4], 1, true).await;
    let locals: Vec<_> = remotes.iter().map(|_| rig.local(3000, 0)).collect();
    let mut batch = Batch::new();
    for (remote, local) in remotes.iter().zip(&locals) {
        batch.write(remote, local).unwrap();
    }

    let run_again = async |revoked: Option<usize>| {
        for _ in 0..4 {
            for local in &locals {
                fill(local, fastrand::u64(..));
            }
            let result = rig.rdma.run(&batch).timeout(PATIENCE).await;
            let report = result.unwrap_or_else(|failed| failed.report);

            for (index, outcome) in report.outcomes().enumerate() {
                let is_revoked = revoked == Some(index);
                let error = outcome.err().map(|error| error.kind());
                assert_eq!(error, is_revoked.then_some(&ErrorKind::Revoked));

                let remote_checksum = rig.remote_checksum(&remotes[index]).await;
                let has_landed = remote_checksum == checksum(&locals[index]);
                assert_eq!(has_landed, !is_revoked);
            }
        }
    };
    run_again(None).await;

    let _cut = SECOND.cut();
    run_again(None).await;

    let revoke = Revoke {
        handle: remotes[1].clone(),
        limit: PATIENCE,
    };
    rig.owner.send(revoke).await.unwrap().unwrap();
    run_again(Some(1)).await;
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn with_no_link_a_forced_op_ends_and_says_why() {
    let rig = rig(&[SECOND], VERBS).await;
    let ends = Ends::new(&rig, 4096).await;
    ends.until_striped_over(&[SECOND]).await;

    let cut = SECOND.cut();
    let read = rig.rdma.read(&ends.remote, ends.local.clone());
    let failed = read.timeout(Duration::from_secs(600)).await.unwrap_err();
    let ErrorKind::NoTransport(reason) = failed.error.kind() else {
        panic!("{}", failed.error);
    };
    let names_a_port = reason.contains("rxe2:1") || reason.contains("rxe3:1");
    assert!(names_a_port, "{}", failed.error);

    drop(cut);
    links_settled().await;
    ends.until_striped_over(&[SECOND]).await;
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn packet_loss_changes_no_result() {
    let rig = rig(&[FIRST], VERBS).await;
    let ends = Ends::new(&rig, 2 << 20).await;
    let loss = FIRST.lose(1);

    for write in [false, true] {
        let before = loss.dropped();
        eventually("packets were dropped", async || {
            assert_eq!(ends.transfer(write).await, Transport::Verbs);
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

    let attempt = async || {
        ends.transfer(true).await;

        let delay = FIRST.delay(2000);
        let write = rig.rdma.write(&ends.remote, rig.local(20_000, 3));
        let early = write.timeout(Duration::from_millis(200)).await;
        delay.spare_new_packets();
        let were_held = early.is_err() && !delay.is_empty();

        ends.transfer(true).await;
        eventually("the held packets were delivered", async || delay.is_empty()).await;

        let landed = rig.remote_checksum(&ends.remote).await;
        assert_eq!(landed, checksum(&ends.local), "after {early:?}");
        were_held
    };
    eventually("a write's packets were held past its deadline", attempt).await;
}
