//! What is put comes back, and mistakes are named.

use actix_mesh_integration::{
    data::random,
    process::eventually,
    weights::{Model, checksums, member::Put},
};
use actix_rdma::Transport;
use actix_tensor_store::{Dtype, Error, Get, Store, Tensor, Value};
use futures_util::future::join;

use crate::{BRIEF, DTYPES, Home, UNTRAINED, assert_says, bytes, dict};

async fn get_tensor(store: &Store, key: &str) -> Tensor {
    store.get(key).await.unwrap().into_tensor().unwrap()
}

pub async fn every_dtype_and_shape_comes_back(home: &Home) {
    let (store, _host) = home.store(None).await;
    for (seed, dtype) in (0..).zip(DTYPES) {
        let shapes: [&[usize]; 5] = [&[3, 5, 8], &[4, 3], &[0], &[2, 0, 4], &[]];
        for shape in shapes
            .into_iter()
            .filter(|shape| !shape.is_empty() || dtype.bitsize() >= 8)
        {
            let tensor = home.random(dtype, shape, seed);
            let dest = home.random(dtype, shape, seed + 100);

            store.put("key", &tensor).await.unwrap();
            store.get_into("key", &dest).await.unwrap();

            let fresh = get_tensor(&store, "key").await;
            assert_eq!((fresh.dtype(), fresh.shape()), (dtype, shape));
            assert_eq!(
                [bytes(&fresh), bytes(&dest)],
                [bytes(&tensor), bytes(&tensor)]
            );
        }
    }
}

#[actix::test]
async fn every_dtype_and_shape_comes_back_over_shm() {
    every_dtype_and_shape_comes_back(&Home::on(Transport::Shm).await).await;
}

#[actix::test]
async fn every_dtype_and_shape_comes_back_over_tcp() {
    every_dtype_and_shape_comes_back(&Home::on(Transport::Tcp).await).await;
}

#[actix::test]
async fn slices_and_views_read_what_plain_indexing_does() {
    let home = Home::start().await;
    let (store, _host) = home.store(None).await;
    let numbers = || (0..24).collect::<Vec<u8>>();
    store
        .put(
            "cube",
            Tensor::new(numbers(), Dtype::U8, &[2, 3, 4]).unwrap(),
        )
        .await
        .unwrap();
    assert_eq!(
        bytes(&store.get_slice("cube", &[1..2, 0..3, 1..3]).await.unwrap()),
        [13, 14, 17, 18, 21, 22]
    );
    assert_eq!(
        store
            .get_slice("cube", &[0..2, 1..1])
            .await
            .unwrap()
            .shape(),
        [2, 0, 4]
    );
    assert_says(
        store.get_slice("cube", &[0..2, 0..4]).await,
        "\"cube\": the slice [0..2, 0..4] is not inside",
    );

    store
        .put(
            "broadcast",
            Tensor::strided(numbers(), Dtype::U8, &[2, 3], &[0, 5]).unwrap(),
        )
        .await
        .unwrap();
    assert_eq!(
        bytes(&get_tensor(&store, "broadcast").await),
        [0, 5, 10, 0, 5, 10]
    );

    store
        .put(
            "nibbles",
            Tensor::new(numbers(), Dtype::F4, &[6, 8]).unwrap(),
        )
        .await
        .unwrap();
    assert_eq!(
        bytes(&store.get_slice("nibbles", &[1..3, 2..6]).await.unwrap()),
        [5, 6, 9, 10]
    );
    assert_says(
        store.get_slice("nibbles", &[1..3, 1..5]).await,
        "whole bytes",
    );
}

#[actix::test]
async fn keys_are_listed_and_deleted_and_mistakes_name_them() {
    let home = Home::start().await;
    let store = Store::start(&home.proc, "store").await.unwrap();
    let tensor = home.random(Dtype::F32, &[2, 3], 1);
    assert_says(store.put("a", &tensor).await, "no running volume");

    store
        .add_volumes(&home.proc.spawn([("gpus", 2)]).await.unwrap(), None)
        .await
        .unwrap();
    assert_eq!(store.volumes().await.unwrap().len(), 1, "one for the host");

    let note = || Value::Bytes(b"step 7".to_vec());
    store
        .put_batch([
            ("a/1", Value::from(&tensor)),
            ("a/é ✓", note()),
            ("b", Value::Bytes(vec![])),
        ])
        .await
        .unwrap();
    store
        .put_state_dict("a", [("1", note()), ("w", Value::from(&tensor))])
        .await
        .unwrap();
    assert_eq!(store.keys("a/").await.unwrap(), ["a/1", "a/é ✓"]);

    let values = store
        .get_batch([("a/é ✓", Get::Whole), ("b", Get::Whole)])
        .await
        .unwrap();
    assert_eq!(
        values
            .into_iter()
            .flat_map(Value::into_bytes)
            .collect::<Vec<_>>(),
        [&b"step 7"[..], b""]
    );
    assert_eq!(
        store.get_state_dict_into("a", &dict([])).await.unwrap()["1"],
        b"step 7"
    );

    assert!(matches!(store.get("c").await, Err(Error::MissingKey(key)) if key == "c"));
    assert_says(
        store
            .get_state_dict_into("a", &dict([("x", &tensor)]))
            .await,
        "there is no \"a/x\"",
    );
    assert_says(
        store
            .get_into("a/1", &home.random(Dtype::I32, &[2, 3], 2))
            .await,
        "\"a/1\": its dtype is F32",
    );
    assert_says(
        store.get_into("b", &tensor).await,
        "\"b\": it is not a tensor",
    );
    assert_says(store.get("a").await, "\"a\": it is a state dict");
    assert_says(
        store.get_state_dict("b").await,
        "\"b\": it is not a state dict",
    );

    let fits = home.random(Dtype::F32, &[2, 3], 2);
    let misfit = home.random(Dtype::F32, &[3, 2], 2);
    let both = [("a/1", Get::Into(fits.clone())), ("a/1", Get::Into(misfit))];
    assert_says(
        store.get_batch(both).await,
        "\"a/1\": its shape is [2, 3], but the destination's is [3, 2]",
    );

    store.put("twin", &tensor).await.unwrap();
    let tied = ["a/1", "twin"].map(|key| (key, Get::Into(fits.clone())));
    assert_says(
        store.get_batch(tied).await,
        "shares memory with \"a/1\" here",
    );
    store.delete("twin").await.unwrap();
    assert_eq!(bytes(&fits), random(24, 2), "nothing lands unless all fit");

    assert_eq!(
        [
            store.delete("a").await.unwrap(),
            store.delete("a").await.unwrap()
        ],
        [true, false]
    );
    assert_eq!(
        [
            store.exists("a").await.unwrap(),
            store.exists("a/1").await.unwrap()
        ],
        [false, true]
    );
    assert_eq!(
        store
            .delete_batch(["a/1", "a/é ✓", "b", "c"])
            .await
            .unwrap(),
        3
    );
    assert_eq!(store.volumes().await.unwrap()[0].used, 0);

    store.shutdown().await.unwrap();
    assert_says(store.keys("").await, "\"store\"");
}

#[actix::test]
async fn a_state_dict_with_an_empty_tensor_a_scalar_and_a_rank_with_no_shard_comes_back() {
    let home = Home::start().await;
    let (store, _host) = home.store(None).await;
    let [empty, scalar, row] =
        [&[0, 3][..], &[], &[1, 6]].map(|shape| home.random(Dtype::F32, shape, 1));
    let no_rows = row.slice(&[1..1, 0..6]).unwrap();
    let ranks = [
        dict([("empty", &empty), ("scalar", &scalar), ("row", &no_rows)]),
        dict([("row", &row), ("tied", &row)]),
        dict([]),
    ];

    let put = async |rank: usize| {
        store
            .with_rank(rank, 3)
            .unwrap()
            .put_state_dict("model", &ranks[rank])
            .await
            .unwrap()
    };
    futures_util::future::join_all((0..3).map(put)).await;

    let back = store.get_state_dict("model").await.unwrap();
    for (name, tensor) in [
        ("empty", &empty),
        ("scalar", &scalar),
        ("row", &row),
        ("tied", &row),
    ] {
        let got = back[name].clone().into_tensor().unwrap();
        assert_eq!((got.shape(), bytes(&got)), (tensor.shape(), bytes(tensor)));
    }

    assert_eq!(
        store.volumes().await.unwrap()[0].used,
        4 + 24,
        "tied tensors are stored once"
    );
    store.get_state_dict_into("model", &ranks[0]).await.unwrap();
}

#[actix::test]
async fn shards_land_together_or_not_at_all() {
    let home = Home::start().await;
    let (store, _host) = home.store(None).await;
    let old = home.random(Dtype::U8, &[4, 4], 1);
    let new = home.random(Dtype::U8, &[4, 4], 2);
    let put = async |rank, rows| {
        store
            .with_rank(rank, 2)?
            .put("w", new.slice(&[rows, 0..4])?)
            .await
    };

    store.put("w", &old).await.unwrap();

    assert_says(
        store.put("w", new.slice(&[0..2, 0..4]).unwrap()).await,
        "\"w\": no rank put its part [2..4, 0..4]",
    );
    let (first, second) = join(put(0, 0..1), put(1, 2..4)).await;
    for outcome in [first, second] {
        assert_says(outcome, "no rank put its part [1..2, 0..4]");
    }

    // Rank 0 gives up on one step while rank 1 is late for it. Neither shard may count towards the
    // next step.
    let skipped = async |rank, rows| {
        store
            .with_rank(rank, 2)?
            .put("w", old.slice(&[rows, 0..4])?)
            .await
    };
    let has_begun = eventually("the put began", async || {
        store.volumes().await.unwrap()[0].used == 16 + 8
    });
    tokio::select! {
        outcome = skipped(0, 0..2) => panic!("it didn't wait: {outcome:?}"),
        () = has_begun => {}
    }
    assert_eq!(bytes(&get_tensor(&store, "w").await), bytes(&old));
    let late = async {
        assert_says(skipped(1, 2..4).await, "rank 0 has left this put");
        put(1, 2..4).await
    };
    assert!(matches!(join(late, put(0, 0..2)).await, (Ok(()), Ok(()))));
    assert_eq!(bytes(&get_tensor(&store, "w").await), bytes(&new));

    let alone = store
        .with_rank(0, 2)
        .unwrap()
        .with_timeout(BRIEF)
        .put("w", &old)
        .await;
    assert!(
        matches!(alone, Err(Error::Timeout { limit: BRIEF, .. })),
        "{alone:?}"
    );
}

#[actix::test]
async fn past_the_memory_limit_a_put_is_refused_and_nothing_is_lost() {
    let home = Home::start().await;
    let (store, _host) = home.store(Some(1000)).await;
    let tensor = |len, seed| home.random(Dtype::U8, &[len], seed);
    store.put("old", tensor(600, 1)).await.unwrap();

    let refused = store
        .put_batch([("fits", tensor(100, 2)), ("old", tensor(600, 3))])
        .await;
    assert!(
        matches!(&refused, Err(Error::Full { key, needed: 600, .. }) if key == "old"),
        "{refused:?}"
    );

    assert_eq!(store.keys("").await.unwrap(), ["old"]);
    assert_eq!(bytes(&get_tensor(&store, "old").await), random(600, 1));

    store.delete("old").await.unwrap();
    store.put("new", tensor(1000, 4)).await.unwrap();
}

#[actix::test]
async fn a_reader_gets_one_whole_put_while_a_writer_replaces_it() {
    let home = Home::start().await;
    let model = Model::new([100_000; 20]);
    let (store, _host) = home.store(None).await;
    let writer = home.member(&model, 0).await;
    let dest = model.at(&home.rdma, UNTRAINED);
    let steps = Vec::from_iter(0..60);
    let sums: Vec<_> = steps
        .iter()
        .map(|step| home.sums_at(&model, *step))
        .collect();
    store
        .put_state_dict("model", model.at(&home.rdma, 0))
        .await
        .unwrap();

    let writing = writer.send(Put {
        store: store.id(),
        key: "model".into(),
        steps,
        rank: 0,
        ranks: 1,
    });
    let mut last = 0;
    let reading = async {
        while last + 1 < sums.len() {
            store.get_state_dict_into("model", &dest).await.unwrap();
            let held = checksums(&dest);
            last += sums[last..]
                .iter()
                .position(|sums| *sums == held)
                .expect("it is one step, and no earlier one");
        }
    };

    join(reading, async { writing.await.unwrap().unwrap() }).await;
}

#[actix::test]
async fn a_thousand_tensors_come_back_alike_in_batches_of_any_size() {
    let home = Home::start().await;
    let (store, _host) = home.store(None).await;
    // A transposed tensor is staged, and this one is larger than the staging buffer.
    let large =
        Tensor::strided(random(20 << 20, 1), Dtype::I64, &[2560, 1024], &[1, 2560]).unwrap();
    let mut source = Vec::from_iter(Model::new([2000; 999]).at(&home.rdma, 1));
    source.push(("large".into(), large));
    let expected: Vec<_> = source.iter().map(|(_, tensor)| bytes(tensor)).collect();

    for size in [1, 10, 1000] {
        let mut back = Vec::new();
        for batch in source.chunks(size) {
            store.put_batch(batch.to_vec()).await.unwrap();
            back.extend(
                store
                    .get_batch(batch.iter().map(|(key, _)| (key, Get::Whole)))
                    .await
                    .unwrap(),
            );
        }

        assert!(
            back.into_iter()
                .flat_map(Value::into_tensor)
                .map(|tensor| bytes(&tensor))
                .eq(expected.iter().cloned())
        );

        assert_eq!(
            store
                .delete_batch(store.keys("").await.unwrap())
                .await
                .unwrap(),
            1000
        );
    }
}

#[actix::test]
#[ignore = "takes 9 GiB of memory"]
async fn slow_a_tensor_over_four_gibibytes_comes_back() {
    let home = Home::start().await;
    let model = Model::new([(4 << 30) + 4098]);
    let (store, _host) = home.store(Some(5 << 30)).await;
    let tensors = model.at(&home.rdma, 1);
    let tensor = &tensors["00000"];
    let sums = checksums(&tensors);
    let end = std::slice::from_ref(&(2 << 30..(2 << 30) + 2049)).to_vec();

    store.put("large", tensor).await.unwrap();
    assert_eq!(
        bytes(&store.get_slice("large", &end).await.unwrap()),
        bytes(&tensor.slice(&end).unwrap())
    );

    actix_mesh_integration::weights::set_step(&tensors, 2);
    store.get_into("large", tensor).await.unwrap();
    assert_eq!(checksums(&tensors), sums);
}
