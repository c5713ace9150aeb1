use std::time::Duration;

use actix_rdma::Transport;
use actix_tensor_store::{Dtype, Feed, Publisher, StateDict, Store, Subscriber, Tensor};
use tracing::{Instrument, info_span};

use crate::{model, noise, reaches, start, traces::ended, value};

#[actix::test]
async fn each_rank_counts_its_own_share_of_a_pull() {
    let generator = start(Transport::Shm).await;
    let ranks = [start(Transport::Shm).await, start(Transport::Shm).await];
    let feed = Feed::start(&generator, "policy").await.unwrap();
    let labels = &[("feed", "policy")];

    let mut publishers = Vec::new();
    for (rank, (offset, len)) in [(0, 300), (300, 700)].into_iter().enumerate() {
        let shard = Tensor::new(noise(len), Dtype::U8, &[len]).unwrap();
        let shard = shard.shard_of(&[1000], &[offset]).unwrap();
        let tensors = StateDict::from([("w".into(), shard)]);

        let builder = Publisher::builder(&feed).rank(rank, 2);
        let publisher = builder.start(&ranks[rank], &tensors).await.unwrap();
        publisher
            .publish()
            .instrument(info_span!("step"))
            .await
            .unwrap();
        publishers.push(publisher);
    }

    let builder = Subscriber::builder(&feed);
    let subscriber = builder
        .start(&generator, &model(noise(1000)))
        .await
        .unwrap();
    assert_eq!(value(&generator, "subscriber_version", labels).await, None);

    let pulls = async {
        subscriber.pull().await.unwrap();
        subscriber.fetch().await.unwrap();
        let in_vain = subscriber.pull().next().timeout(Duration::from_millis(20));
        in_vain.await.unwrap_err();
    };
    pulls.instrument(info_span!("sync")).await;

    reaches(&generator, "pull_bytes_total", labels, 2000).await;
    reaches(&generator, "pull_seconds_count", labels, 2).await;
    reaches(&generator, "pull_failures_total", labels, 1).await;
    reaches(&generator, "subscriber_version", labels, 1).await;
    for (proc, len) in ranks.iter().zip([300, 700]) {
        reaches(proc, "served_pull_bytes_total", labels, 2 * len).await;
        reaches(proc, "served_pull_seconds_count", labels, 2).await;
        reaches(proc, "served_pull_failures_total", labels, 0).await;
        reaches(proc, "commit_bytes_total", labels, 2 * len).await;
        reaches(proc, "commit_failures_total", labels, 0).await;
        reaches(proc, "publisher_version", labels, 1).await;
    }

    let fields = ["feed", "version", "bytes", "transport", "path"];
    for path in ["sync/pull", "sync/fetch"] {
        assert_eq!(
            ended(path)[0].of(fields),
            ["policy", "1", "1000", "shm", "host"]
        );

        let transfers = ended(&format!("{path}/transfer"));
        let mut lens = Vec::from_iter(transfers.iter().map(|one| one.of(["bytes"])[0]));
        lens.sort_unstable();
        assert_eq!(lens, ["300", "700"]);
    }
    assert!(ended("sync/pull")[1].of(["error"])[0].contains("deadline"));
    assert_eq!(
        ended("step/commit")[1].of(fields),
        ["policy", "1", "700", "", ""]
    );

    let nothing = StateDict::new();
    let alone = Publisher::builder(&feed)
        .prepare(&generator, &nothing)
        .await;
    assert!(alone.is_err());
    reaches(&generator, "commit_failures_total", labels, 1).await;

    drop((publishers, subscriber));
    assert_eq!(value(&ranks[0], "publisher_version", labels).await, None);
}

#[actix::test]
async fn both_ends_count_puts_and_gets() {
    let home = start(Transport::Tcp).await;
    let client = start(Transport::Tcp).await;
    let served = Store::start(&home, "store").await.unwrap();
    served.add_volume(None).await.unwrap();

    let store = Store::connect(&client, &served.id()).unwrap();
    let calls = async {
        store
            .put_state_dict("ckpt", model(noise(5000)))
            .await
            .unwrap();
        store.get_state_dict("ckpt").await.unwrap();
        store.get("missing").await.unwrap_err();
    };
    calls.instrument(info_span!("calls")).await;

    for (proc, prefix) in [(&client, ""), (&home, "served_")] {
        for (op, failures) in [("put", 0), ("get", 1)] {
            reaches(proc, &format!("{prefix}{op}_bytes_total"), &[], 5000).await;
            reaches(proc, &format!("{prefix}{op}_seconds_count"), &[], 1).await;
            reaches(proc, &format!("{prefix}{op}_failures_total"), &[], failures).await;
        }
    }

    for path in ["calls/put", "calls/get"] {
        let fields = ["key", "bytes", "transport", "path"];
        assert_eq!(ended(path)[0].of(fields), ["ckpt", "5000", "tcp", "host"]);
    }
    assert_eq!(ended("calls/get/transfer")[0].of(["bytes"]), ["5000"]);
}
