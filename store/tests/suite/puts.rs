//! A put stores the values that it was given, from the same put of every rank, and in the order of
//! the calls.

use actix_mesh_integration::{
    data::{fill, random},
    process::{PATIENCE, eventually},
    weights::{
        Model, checksums,
        member::{Inspect, Put},
    },
};
use actix_tensor_store::{Dtype, Error, Store, Tensor, Value};
use futures_util::{
    FutureExt,
    future::{join, join_all},
};

use crate::{BRIEF, Home, UNTRAINED, assert_says, bytes, dict, process_of};

async fn stored(store: &Store, key: &str) -> Vec<u8> {
    bytes(&store.get(key).await.unwrap().into_tensor().unwrap())
}

/// The half of step `step` that `rank` has.
fn half(step: u64, rank: usize) -> Tensor {
    let whole = Tensor::new(random(8, step), Dtype::U8, &[2, 4]).unwrap();
    whole.slice(&[rank..rank + 1, 0..4]).unwrap()
}

fn ranks(store: &Store) -> [Store; 2] {
    [0, 1].map(|rank| store.with_rank(rank, 2).unwrap())
}

#[actix::test]
async fn one_clients_calls_on_a_key_take_effect_in_their_order() {
    let home = Home::start().await;
    let (store, _host) = home.store(None).await;
    let large = home.random(Dtype::U8, &[8 << 20], 1);
    for seed in 0..10 {
        let small = home.random(Dtype::U8, &[1], seed);
        let (first, second, got, deleted, exists) = tokio::join!(
            biased;
            store.put("key", &large),
            store.put_batch([("other", &small), ("key", &small)]),
            stored(&store, "key"),
            store.delete("key"),
            store.exists("key"),
        );

        first.and(second).unwrap();
        assert_eq!(
            (got, deleted.unwrap(), exists.unwrap()),
            (bytes(&small), true, false)
        );
    }
}

#[actix::test]
async fn a_tensor_that_changes_before_it_is_copied_is_not_stored() {
    let home = Home::start().await;
    let (store, host) = home.store(None).await;
    let tensor = home.random(Dtype::U8, &[1000], 1);
    store.put("key", &tensor).await.unwrap();

    let volume = process_of(&host).await;
    volume.suspend().await;
    let mut put = store.put("key", &tensor).boxed();
    assert!((&mut put).now_or_never().is_none());
    fill(&tensor.region().slice(..500).unwrap(), 2);
    volume.resume();
    assert_says(put.await, "\"key\": it was changed during the put");
    assert_eq!(stored(&store, "key").await, random(1000, 1));
}

#[actix::test]
async fn a_put_that_fails_on_one_rank_fails_on_all_and_the_next_ones_pair() {
    let home = Home::start().await;
    let (store, _host) = home.store(None).await;
    let [first, second] = ranks(&store);

    second.skip_put_batch(["w"]);
    let (skipped, early, late) = tokio::join!(
        biased;
        first.put("w", half(1, 0)),
        first.put("w", half(2, 0)),
        second.put("w", half(2, 1)),
    );
    assert!(
        matches!(skipped, Err(Error::PutAbandoned { rank: 1, .. })),
        "{skipped:?}"
    );
    early.and(late).unwrap();
    assert_eq!(stored(&store, "w").await, random(8, 2));

    // The second of these is dropped while it waits for the first.
    let mut waiting = first.put("w", half(3, 0)).boxed();
    assert!((&mut waiting).now_or_never().is_none());
    assert!(first.put("w", half(4, 0)).now_or_never().is_none());
    let (waited, landed) = join(waiting, second.put("w", half(3, 1))).await;
    waited.and(landed).unwrap();
    assert_says(
        second.put("w", half(4, 1)).await,
        "rank 0 has left this put",
    );
    assert_eq!(stored(&store, "w").await, random(8, 3));
}

#[actix::test]
async fn a_delete_lets_no_late_rank_into_the_next_put() {
    let home = Home::start().await;
    let (store, _host) = home.store(None).await;
    let [first, second] = ranks(&store);
    assert!(
        first
            .with_timeout(BRIEF)
            .put("w", half(1, 0))
            .await
            .is_err()
    );
    first.delete("w").await.unwrap();
    assert_says(
        second.put("w", half(1, 1)).await,
        "rank 0 has left this put",
    );
}

#[actix::test]
async fn puts_that_name_their_step_pair_by_it() {
    let home = Home::start().await;
    let (store, _host) = home.store(None).await;
    let ranks = ranks(&store);
    let put = async |rank: usize, step, limit| {
        let store = ranks[rank].with_step(step).with_timeout(limit);
        store.put("w", half(step, rank)).await
    };

    assert!(put(0, 3, BRIEF).await.is_err());
    let catch_up = async {
        for step in 1..4 {
            assert_says(put(1, step, PATIENCE).await, "rank 0 has gone on to step 4");
        }
        put(1, 4, PATIENCE).await
    };
    let (behind, ahead) = join(catch_up, put(0, 4, PATIENCE)).await;
    behind.and(ahead).unwrap();
    assert_eq!(stored(&store, "w").await, random(8, 4));
}

#[actix::test]
async fn no_crash_blocks_a_key_or_mixes_its_steps() {
    let home = Home::start().await;
    let model = Model::new([1000]);
    let (store, _host) = home.store(None).await;
    let put = |rank, step| Put {
        store: store.id(),
        key: "model".into(),
        steps: vec![step],
        rank,
        ranks: 2,
    };
    let mut members = [home.member(&model, 0).await, home.member(&model, 0).await];

    // Rank 0 has begun a put each time, and rank 1 has not.
    for (step, victims) in [
        (1, &[][..]),
        (3, &[0]),
        (5, &[1]),
        (7, &[0, 1]),
        (9, &[1, 0]),
    ] {
        if !victims.is_empty() {
            let begun = members[0].send(put(0, step - 1));
            eventually("the put began", async || {
                store.volumes().await.unwrap()[0].used == 2000
            })
            .await;
            for victim in victims {
                process_of(&members[*victim]).await.kill();
                home.proc.ended(members[*victim].id().proc()).await;
            }
            assert!(!matches!(begun.await, Ok(Ok(()))));

            if victims == [0] {
                assert_says(
                    members[1].send(put(1, step - 1)).await.unwrap(),
                    "rank 0 has left this put",
                );
            }

            for victim in victims {
                members[*victim] = home.member(&model, 0).await;
            }
        }

        for outcome in join_all([0, 1].map(|rank| members[rank].send(put(rank, step)))).await {
            outcome.unwrap().unwrap();
        }

        let dest = model.at(&home.rdma, UNTRAINED);
        store.get_state_dict_into("model", &dest).await.unwrap();
        assert_eq!(checksums(&dest), home.sums_at(&model, step));
    }
}

#[actix::test]
async fn ranks_that_put_different_values_under_one_name_are_refused() {
    let home = Home::start().await;
    let (store, _host) = home.store(None).await;
    let _second_volume = home.volume(&store, None).await;
    let ranks = ranks(&store);
    let put = async |values: [Value; 2]| {
        let [first, second] = values;
        let puts = [
            ranks[0].put_state_dict("k", [("x", first)]),
            ranks[1].put_state_dict("k", [("x", second)]),
        ];
        join_all(puts).await
    };
    let rows = |seed, rows| {
        let whole = home.random(Dtype::U8, &[4, 300_000], seed);
        Value::from(whole.slice(&[rows, 0..300_000]).unwrap())
    };
    let encoded = |byte, digest| Value::Encoded {
        bytes: vec![byte],
        digest,
    };

    for agreeing in [
        [encoded(1, 7), encoded(2, 7)],
        [vec![1].into(), vec![1].into()],
        [rows(1, 0..3), rows(1, 2..4)],
        [rows(1, 0..4), rows(1, 0..4)],
    ] {
        for outcome in put(agreeing).await {
            outcome.unwrap();
        }
    }

    for differing in [
        [encoded(1, 7), encoded(1, 8)],
        [vec![1].into(), vec![2].into()],
        [rows(2, 0..3), rows(3, 2..4)],
        [rows(2, 0..4), rows(3, 0..4)],
    ] {
        for outcome in put(differing).await {
            assert_says(outcome, "\"k/x\": ranks 0 and 1 put different values");
        }
    }

    let kept = store.get_state_dict("k").await.unwrap().remove("x");
    assert!(bytes(&kept.unwrap().into_tensor().unwrap()) == random(1_200_000, 1));
}

#[actix::test]
async fn one_group_does_not_drop_another_groups_tensors() {
    let home = Home::start().await;
    let (store, _host) = home.store(None).await;
    let tensor = home.random(Dtype::U8, &[4], 1);
    let put = async |group, name| {
        store
            .with_group(group)
            .put_state_dict("k", [(name, &tensor)])
            .await
    };

    put(0, "first").await.unwrap();
    put(2, "first").await.unwrap();
    assert_says(
        put(0, "second").await,
        "another group of ranks has put \"first\"",
    );
    put(2, "second").await.unwrap();
}

#[actix::test]
async fn a_tied_destination_needs_only_one_of_its_names() {
    let home = Home::start().await;
    let (store, _host) = home.store(None).await;
    let [source, dest] = [1, 2].map(|seed| home.random(Dtype::U8, &[4], seed));
    store
        .put_state_dict(
            "k",
            [
                ("embed", &source),
                ("state.0", &source),
                ("state0", &source),
            ],
        )
        .await
        .unwrap();

    let tied = dict([("embed", &dest), ("a_head", &dest)]);
    let others = store
        .get_members("k", &tied, &["state".into()])
        .await
        .unwrap();
    assert_eq!(
        (bytes(&dest), Vec::from_iter(others.into_keys())),
        (bytes(&source), vec!["state.0".into()])
    );
}

#[actix::test]
async fn the_limit_counts_what_small_keys_really_take() {
    const LIMIT: usize = 32 << 20;
    let home = Home::start().await;
    let (store, host) = home.store(Some(LIMIT)).await;
    let (volume, _) = host.send(Inspect {}).await.unwrap();
    let before = volume.memory("VmRSS");

    let mut keys = 0;
    let refusal = loop {
        match store
            .put_batch((keys..keys + 1000).map(|key| (key.to_string(), vec![7; 64])))
            .await
        {
            Ok(()) => keys += 1000,
            Err(refusal) => break refusal,
        }
    };

    assert!(matches!(refusal, Error::Full { .. }), "{refusal}");
    assert!((15_000..25_000).contains(&keys), "{keys} keys");
    assert!(volume.memory("VmRSS") - before < LIMIT);

    store
        .delete_batch(store.keys("").await.unwrap())
        .await
        .unwrap();
    assert_eq!(store.volumes().await.unwrap()[0].used, 0);
}
