//! The store while its writers and volumes stop or die.

use std::time::Duration;

use actix_mesh_integration::{
    process::{Process, eventually},
    weights::{
        Model, checksums,
        member::{Inspect, Put},
    },
};
use actix_tensor_store::{Dtype, Error, Store};

use crate::{BRIEF, Home, UNTRAINED, bytes, process_of};

async fn used(store: &Store) -> usize {
    store
        .volumes()
        .await
        .unwrap()
        .iter()
        .map(|volume| volume.used)
        .sum()
}

#[actix::test]
async fn a_writer_that_dies_leaves_the_old_value() {
    let home = Home::start().await;
    let model = Model::new([100_000; 4]);
    let (store, host) = home.store(None).await;
    let writer = home.member(&model, 0).await;
    let volume = process_of(&host).await;
    let doomed = process_of(&writer).await;
    store
        .put_state_dict("model", model.at(&home.rdma, 0))
        .await
        .unwrap();

    // The stopped volume holds the put open, with its room reserved.
    volume.suspend().await;
    let _putting = writer.send(Put {
        store: store.id(),
        key: "model".into(),
        steps: vec![1],
        rank: 0,
        ranks: 1,
    });
    eventually("the put began", async || {
        used(&store).await == 2 * model.bytes()
    })
    .await;
    doomed.kill();
    eventually("its room came back", async || {
        used(&store).await == model.bytes()
    })
    .await;
    volume.resume();

    let dest = model.at(&home.rdma, UNTRAINED);
    store.get_state_dict_into("model", &dest).await.unwrap();
    assert_eq!(checksums(&dest), home.sums_at(&model, 0));
}

#[actix::test]
async fn a_put_that_timed_out_never_lands_later() {
    let home = Home::start().await;
    let (store, host) = home.store(None).await;
    let volume = process_of(&host).await;
    let [old, late] = [1, 2].map(|seed| home.random(Dtype::U8, &[1000], seed));
    store.put("key", &old).await.unwrap();

    volume.suspend().await;
    assert!(matches!(
        store.with_timeout(BRIEF).put("key", &late).await,
        Err(Error::Timeout { .. })
    ));
    volume.resume();

    store.put("after", &late).await.unwrap();
    assert_eq!(
        bytes(&store.get("key").await.unwrap().into_tensor().unwrap()),
        bytes(&old)
    );
}

#[actix::test]
async fn a_dead_volume_loses_only_its_own_keys_and_can_be_replaced() {
    let home = Home::start().await;
    let (store, doomed) = home.store(Some(2000)).await;
    let _others = [
        home.volume(&store, Some(2000)).await,
        home.volume(&store, Some(2000)).await,
    ];
    let tensor = |seed| home.random(Dtype::U8, &[1000], seed);
    store
        .put_batch((0..6).map(|seed| (seed.to_string(), tensor(seed))))
        .await
        .unwrap();

    process_of(&doomed).await.kill();
    eventually("the store noticed", async || {
        store.volumes().await.unwrap().len() == 2
    })
    .await;

    let mut lost = Vec::new();
    for seed in 0..6 {
        match store.get(&seed.to_string()).await {
            Ok(value) => assert_eq!(bytes(&value.into_tensor().unwrap()), bytes(&tensor(seed))),
            Err(Error::VolumeGone { key, volume, .. }) => {
                assert_eq!((key, volume.proc()), (seed.to_string(), doomed.id().proc()));
                lost.push(seed);
            }
            Err(other) => panic!("{other}"),
        }
    }
    assert_eq!(lost.len(), 2);

    let _replacement = home.volume(&store, Some(2000)).await;
    for seed in lost {
        store.put(&seed.to_string(), tensor(seed)).await.unwrap();
        assert_eq!(
            bytes(
                &store
                    .get(&seed.to_string())
                    .await
                    .unwrap()
                    .into_tensor()
                    .unwrap()
            ),
            bytes(&tensor(seed))
        );
    }
}

#[actix::test]
async fn a_volume_that_dies_under_a_get_and_a_put_ends_both() {
    let home = Home::on(actix_rdma::Transport::Tcp).await;
    let (store, doomed) = home.store(None).await;
    let tensor = home.random(Dtype::U8, &[1000], 1);
    let process = process_of(&doomed).await;
    store.put("old", &tensor).await.unwrap();

    process.suspend().await;
    let (got, put, ()) = tokio::join!(store.get("old"), store.put("new", &tensor), async {
        eventually("the put began", async || used(&store).await == 2000).await;
        process.kill();
    });

    assert!(
        matches!(&got, Err(Error::VolumeGone { key, .. }) if key == "old"),
        "{got:?}"
    );
    crate::assert_says(put, "no running volume");
}

/// Registrations, descriptors and memory come back to where they were, at both ends.
pub async fn rounds_leak_nothing(home: &Home, rounds: u64, len: usize) {
    let (store, host) = home.store(None).await;
    let tensor = home.random(Dtype::U8, &[len], 1);
    let volume = process_of(&host).await;

    let mut descriptors = 0;
    for round in 0..rounds {
        let all = async {
            store.put("key", &tensor).await.unwrap();
            assert_eq!(
                store
                    .get("key")
                    .await
                    .unwrap()
                    .into_tensor()
                    .unwrap()
                    .byte_len(),
                len
            );
        };
        // Every fourth is dropped at some point on its way.
        let limit = if round % 4 == 3 {
            Duration::from_micros(round * 997 % 5000)
        } else {
            Duration::from_secs(3600)
        };
        let _ = tokio::time::timeout(limit, all).await;

        store.delete("key").await.unwrap();
        if round == 2 {
            descriptors = volume.descriptors();
        }
    }

    drop(tensor);
    store
        .put("held", home.random(Dtype::U8, &[len], 2))
        .await
        .unwrap();
    eventually("only one value is left", async || used(&store).await == len).await;
    store.shutdown().await.unwrap();

    let is_clear = |stats: actix_rdma::Stats| {
        (stats.exposures, stats.registrations, stats.allocated) == (0, 0, 0)
    };
    eventually("the volume's proc is clear", async || {
        is_clear(host.send(Inspect {}).await.unwrap().1)
    })
    .await;
    eventually("this proc is clear", async || is_clear(home.rdma.stats())).await;

    // Each may keep a pool of 256 MiB, and pooled connections.
    assert!(volume.descriptors() <= descriptors + 32);
    assert!(volume.memory("RssShmem") + volume.memory("RssAnon") < 400 << 20);
}

#[actix::test]
async fn rounds_of_put_get_and_delete_leak_nothing() {
    rounds_leak_nothing(&Home::start().await, 400, 2 << 20).await;
}

#[actix::test]
#[ignore = "moves 64 GiB"]
async fn slow_two_thousand_rounds_of_16_mebibytes_leak_nothing() {
    rounds_leak_nothing(&Home::start().await, 2000, 16 << 20).await;
    assert!(
        Process::current().memory("RssShmem") < 2 * (256 << 20) + (64 << 20),
        "its own pool, and the volume's"
    );
}
