use actix_collectives::{Array, Group, Reduction};
use actix_rdma::Transport;
use tracing::{Instrument, info_span};

use crate::{noise, reaches, start, traces::ended};

const LARGE: usize = 1 << 20;

#[actix::test]
async fn every_rank_counts_what_it_sends_and_receives() {
    let procs = [start(Transport::Shm).await, start(Transport::Shm).await];
    let ids = procs.each_ref().map(|proc| proc.id());

    let run = async |rank: usize| {
        let group = Group::join(&procs[rank], &ids, "team").await.unwrap();
        let small = Array::from_slice(&noise(8));

        group
            .broadcast(&Array::from_slice(&noise(LARGE)), 0)
            .await
            .unwrap();
        if rank == 0 {
            group.send(1, 7, &small).await.unwrap();
        } else {
            group.recv(0, 7, &small).await.unwrap();
        }

        let reduction = [Reduction::Sum, Reduction::Max][rank];
        group.all_reduce(&small, reduction).await.unwrap_err();
        group
    };
    let _groups = tokio::join!(
        run(0).instrument(info_span!("sender")),
        run(1).instrument(info_span!("receiver")),
    );

    // In a broadcast, the ranks also swap 8 bytes to see that they agree.
    let broadcasts = &[("op", "broadcast")];
    reaches(
        &procs[0],
        "collective_sent_bytes_total",
        broadcasts,
        LARGE + 8,
    )
    .await;
    reaches(
        &procs[0],
        "collective_sent_bytes_total",
        &[("op", "send")],
        8,
    )
    .await;
    reaches(
        &procs[1],
        "collective_received_bytes_total",
        &[],
        LARGE + 16,
    )
    .await;
    for proc in &procs {
        reaches(proc, "collective_seconds_count", &[], 2).await;
        reaches(
            proc,
            "collective_failures_total",
            &[("op", "all_reduce")],
            1,
        )
        .await;
    }

    let events = ended("receiver/collective");
    let large = &*(LARGE + 16).to_string();
    assert_eq!(
        events[0].of(["op", "group", "rank", "bytes"]),
        ["broadcast", "team", "1", large]
    );
    assert!(
        events[0].of(["transport"])[0].starts_with("shm"),
        "{events:?}"
    );
    assert_eq!(
        events[1].of(["op", "bytes", "transport"]),
        ["recv", "8", "message"]
    );
    assert!(!ended("receiver/collective/transfer").is_empty());
}
