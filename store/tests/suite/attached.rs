//! Stores that are found by their address, and parties that come and go. `python/tests` has the
//! same with processes that are killed and suspended.

use std::net::SocketAddr;

use actix_mesh::Proc;
use actix_mesh_integration::{
    net::free_address,
    process::{PATIENCE, eventually},
    weights::{Model, checksums, set_step},
};
use actix_rdma::Rdma;
use actix_tensor_store::{
    Dtype, Error, Feed, Publisher, StateDict, Store, Subscriber, Tensor, Value,
};
use futures_util::FutureExt;

use crate::{BRIEF, UNTRAINED, assert_says};

fn model() -> Model {
    Model::new([1_500_000, 0, 2, 40_000])
}

async fn serve(address: SocketAddr) -> Proc {
    let builder = Proc::builder().plugin(Rdma::default()).serve_at(address);
    let proc = builder.start().await.unwrap();
    Store::serve(&proc, None).await.unwrap();
    proc
}

/// A program that knows only the address.
struct Client {
    proc: Proc,
    store: Store,
    feed: Feed,
    tensors: StateDict,
}

impl Client {
    async fn start(address: SocketAddr, step: u64) -> Self {
        let builder = Proc::builder().plugin(Rdma::default()).client_of(address);
        let proc = builder.start().await.unwrap();
        let store = Store::of(&proc).unwrap();

        Self {
            feed: store.feed("policy").await.unwrap(),
            tensors: model().at(&Rdma::of(&proc).unwrap(), step),
            store,
            proc,
        }
    }

    async fn publisher(&self) -> Publisher {
        let builder = Publisher::builder(&self.feed);
        builder.start(&self.proc, &self.tensors).await.unwrap()
    }

    async fn subscriber(&self) -> Subscriber {
        let builder = Subscriber::builder(&self.feed);
        builder.start(&self.proc, &self.tensors).await.unwrap()
    }

    fn assert_holds(&self, step: u64) {
        let expected = model().at(&Rdma::of(&self.proc).unwrap(), step);
        assert_eq!(
            checksums(&self.tensors),
            checksums(&expected),
            "step {step}"
        );
    }
}

#[actix::test]
async fn the_store_may_come_last_and_restart_and_its_keys_then_fail_by_name() {
    let address = free_address();
    let trainer = Client::start(address, 0).await;
    let generator = Client::start(address, UNTRAINED).await;
    let publisher = trainer.publisher().await;
    let subscriber = generator.subscriber().await;

    set_step(&trainer.tensors, 1);
    assert_eq!(publisher.publish().await.unwrap(), 1);
    assert_says(
        subscriber.pull().timeout(BRIEF).await,
        &format!("the store at {address}"),
    );
    assert_says(
        trainer.store.with_timeout(BRIEF).get("k").await,
        "\"k\" at the store at",
    );

    let (pulled, put, server) = tokio::join!(
        subscriber.pull().into_future(),
        trainer.store.put("k", b"hello".to_vec()),
        serve(address)
    );
    assert_eq!((pulled.unwrap().version(), put.is_ok()), (1, true));
    let value = generator.store.get("k").await.unwrap();
    assert!(matches!(value, Value::Bytes(bytes) if bytes == b"hello"));
    assert_says(generator.store.shutdown().await, "other programs");

    // Those who know each other need no store.
    server.stop().await;
    set_step(&trainer.tensors, 2);
    publisher.publish().await.unwrap();
    subscriber.pull().next().await.unwrap();
    generator.assert_holds(2);

    let _server = serve(address).await;
    let lost = generator.store.get("k").await;
    assert!(
        matches!(&lost, Err(Error::MissingKey(key)) if key == "k"),
        "{lost:?}"
    );

    let newcomer = Client::start(address, UNTRAINED).await;
    assert_eq!(
        newcomer.subscriber().await.pull().await.unwrap().version(),
        2
    );
    newcomer.assert_holds(2);
}

#[actix::test]
async fn a_put_of_shards_that_died_with_the_store_pairs_with_no_later_one() {
    for (is_laggard_first, is_first_put) in
        [(false, false), (true, false), (false, true), (true, true)]
    {
        let address = free_address();
        let server = serve(address).await;
        let ranks = [
            Client::start(address, 0).await,
            Client::start(address, 0).await,
        ];

        let put = async |rank: usize, step: u8| {
            let shard = Tensor::new(vec![step], Dtype::U8, &[1])?.shard_of(&[2], &[rank])?;
            ranks[rank].store.with_rank(rank, 2)?.put("k", shard).await
        };
        if !is_first_put {
            tokio::try_join!(put(0, 1), put(1, 1)).unwrap();
        }
        let used = async || ranks[0].store.volumes().await.unwrap()[0].used;
        let used_before = used().await;

        let mut lost = Box::pin(put(0, 2));
        eventually("the put is waiting", async || {
            assert!((&mut lost).now_or_never().is_none());
            used().await > used_before
        })
        .await;
        let (lost, ()) = tokio::join!(lost, server.stop());
        assert_says(lost, "\"k\"");

        let _server = serve(address).await;
        let laggard = async {
            assert_says(put(1, 2).await, "gone on to a later put");
            put(1, 3).await
        };
        if is_laggard_first {
            tokio::try_join!(laggard, put(0, 3)).unwrap();
        } else {
            tokio::try_join!(put(0, 3), laggard).unwrap();
        }

        let stored = ranks[0]
            .store
            .get("k")
            .await
            .unwrap()
            .into_tensor()
            .unwrap();
        assert_eq!(stored.to_vec().unwrap(), [3, 3]);
    }
}

/// One of a job's two ranks. Its one byte is `value`, and it counts from 7.
async fn start_rank(
    client: &Client,
    job: &str,
    rank: usize,
    value: u8,
) -> Result<Publisher, Error> {
    let shard = Tensor::new(vec![value], Dtype::U8, &[1])?.shard_of(&[2], &[rank])?;
    let tensors = StateDict::from([("w".into(), shard)]);

    let builder = Publisher::builder(&client.feed).first_version(7);
    let builder = builder.rank(rank, 2).job(job);
    builder.start(&client.proc, &tensors).await
}

/// A subscriber to those ranks, and its tensor.
async fn subscribe_to_ranks(client: &Client) -> (Subscriber, Tensor) {
    let whole = Tensor::new(vec![0u8; 2], Dtype::U8, &[2]).unwrap();
    let tensors = StateDict::from([("w".into(), whole.clone())]);

    let builder = Subscriber::builder(&client.feed).relay(false);
    (builder.start(&client.proc, &tensors).await.unwrap(), whole)
}

#[actix::test]
async fn a_job_takes_the_feed_from_the_leftovers_of_an_earlier_one() {
    for (first_rank, restarts_store) in [(0, false), (1, false), (0, true), (1, true)] {
        let address = free_address();
        let mut server = serve(address).await;
        let client = Client::start(address, 0).await;
        let (subscriber, weights) = subscribe_to_ranks(&client).await;

        let crashed = start_rank(&client, "old", 0, 1).await.unwrap();
        let leftover = start_rank(&client, "old", 1, 1).await.unwrap();
        let intruder = start_rank(&client, "new", first_rank, 2).await;
        assert_says(intruder, "end the job \"old\"");

        drop(crashed);
        if restarts_store {
            server.stop().await;
            server = serve(address).await;
            eventually("the leftover has found the store", async || {
                let feeds = client.store.status().await.unwrap().feeds;
                feeds.iter().any(|feed| feed.publishers.len() == 1)
            })
            .await;
        }

        let _first = start_rank(&client, "new", first_rank, 2).await.unwrap();
        let expected = ["of one job", "rank 0"][first_rank];
        assert_says(subscriber.pull().timeout(BRIEF).await, expected);

        let _second = start_rank(&client, "new", 1 - first_rank, 2).await.unwrap();
        subscriber.pull().await.unwrap();
        assert_eq!(weights.to_vec().unwrap(), [2, 2]);

        eventually("the leftover was told", async || leftover.update().is_err()).await;
        assert_says(leftover.publish().await, "another trainer has taken");
        server.stop().await;
    }
}

#[actix::test]
async fn a_trainer_keeps_its_feed_from_one_that_started_while_the_store_was_away() {
    let address = free_address();
    let mut server = serve(address).await;
    let trainer = Client::start(address, 0).await;
    let mistake = Client::start(address, 1).await;
    let publisher = trainer.publisher().await;

    for version in 1..=3 {
        server.stop().await;
        let newcomer = mistake.publisher().await;
        server = serve(address).await;

        eventually("one of them was refused", async || {
            newcomer.update().is_err() || publisher.update().is_err()
        })
        .await;
        assert_says(newcomer.publish().await, "is publishing from");
        assert_eq!(publisher.publish().await.unwrap(), version);
    }
}

#[actix::test]
async fn a_rank_that_is_left_may_join_the_job_of_a_replacement() {
    let address = free_address();
    let _server = serve(address).await;
    let client = Client::start(address, 0).await;
    let (subscriber, weights) = subscribe_to_ranks(&client).await;

    let survivor = start_rank(&client, "old", 1, 1).await.unwrap();
    let _replacement = start_rank(&client, "new", 0, 2).await.unwrap();
    survivor.set_job("new");

    subscriber.pull().await.unwrap();
    assert_eq!(weights.to_vec().unwrap(), [2, 1]);
}

/// An unoptimised build has several copies of a future in each frame that it passes through.
#[actix::test]
async fn futures_are_small_enough_for_the_stack_of_an_unoptimised_build() {
    let Client {
        proc, store, feed, ..
    } = Client::start(free_address(), 0).await;

    let sizes = [
        size_of_val(&proc.reconnect(proc.id())),
        size_of_val(&store.get("k")),
        size_of_val(&Subscriber::builder(&feed).follow(&proc)),
    ];
    assert!(sizes.iter().all(|size| *size < 8192), "{sizes:?}");
}

#[actix::test]
async fn a_wrong_secret_is_refused_at_once() {
    let address = free_address();
    let _server = serve(address).await;

    let builder = Proc::builder().plugin(Rdma::default()).secret("another");
    let proc = builder.client_of(address).start().await.unwrap();
    let store = Store::of(&proc).unwrap();
    assert_says(store.ready().await, "ACTIX_MESH_SECRET");

    let feed = store.feed("policy").await.unwrap();
    assert_says(
        Subscriber::builder(&feed).follow(&proc).await,
        "ACTIX_MESH_SECRET",
    );
    assert_says(Store::attach(&proc, "node1"), "a host and a port");
}

#[actix::test]
async fn a_feed_of_its_own_moves_to_the_proc_that_restarts_at_its_address() {
    let address = free_address();
    let start_feed = async || {
        let home = Proc::builder().serve_at(address).start().await.unwrap();
        (Feed::start(&home, "policy").await.unwrap(), home)
    };

    let (feed, home) = start_feed().await;
    let trainer = Client {
        feed,
        ..Client::start(address, 7).await
    };
    let _publisher = trainer.publisher().await;
    home.stop().await;

    let (feed, _home) = start_feed().await;
    let generator = Client {
        feed,
        ..Client::start(address, UNTRAINED).await
    };
    generator.subscriber().await.pull().await.unwrap();
    generator.assert_holds(7);
}

#[actix::test]
async fn a_subscriber_with_no_tensors_learns_them_from_the_trainer_or_from_a_peer() {
    let address = free_address();
    let _server = serve(address).await;
    let trainer = Client::start(address, 3).await;
    let _publisher = trainer.publisher().await;

    let describe = async |client: &Client, subscriber: &Subscriber| {
        let reserved = subscriber.pull().reserve().await.unwrap();
        let described = reserved.describe().await.unwrap();

        assert_eq!(described.len(), client.tensors.len());
        for (info, (name, tensor)) in described.iter().zip(&client.tensors) {
            assert_eq!(info.names, [name.as_str()]);
            assert_eq!((info.dtype, &*info.shape), (tensor.dtype(), tensor.shape()));
        }
        reserved
    };

    let first = Client::start(address, UNTRAINED).await;
    let builder = Subscriber::builder(&first.feed);
    let holder = builder.start_unbound(&first.proc).await.unwrap();
    assert_says(holder.pull().await, "give some to read_into");
    assert_says(holder.fetch().await, "doesn't know what to fetch");

    let reserved = describe(&first, &holder).await;
    reserved.read_into(&first.tensors).await.unwrap();
    first.assert_holds(3);
    trainer.proc.stop().await;

    let second = Client::start(address, UNTRAINED).await;
    let builder = Subscriber::builder(&second.feed);
    let newcomer = builder.start_unbound(&second.proc).await.unwrap();

    let reserved = describe(&second, &newcomer).await;
    let lost = reserved.read_into(&second.tensors).await.unwrap_err();
    assert!(matches!(lost, Error::SourceLost(_)), "{lost}");

    let reserved = describe(&second, &newcomer).await;
    let pulled = reserved.read_into(&second.tensors).await.unwrap();
    assert_eq!(pulled.relayed_bytes(), model().bytes());
    second.assert_holds(3);
}

#[actix::test]
async fn a_newcomer_starts_from_a_peer_that_has_not_changed_its_weights() {
    let address = free_address();
    let server = serve(address).await;
    let trainer = Client::start(address, 0).await;
    let publisher = trainer.publisher().await;

    let mut generators = Vec::new();
    for step in 1..=3 {
        set_step(&trainer.tensors, step.min(2));
        if step <= 2 {
            publisher.publish().await.unwrap();
        }

        let generator = Client::start(address, UNTRAINED).await;
        let subscriber = generator.subscriber().await;
        subscriber.fetch().await.unwrap();
        subscriber.apply().await.unwrap();
        generators.push((generator, subscriber));
    }

    // One is behind, one spoils its weights, and the store forgets them all.
    set_step(&generators[1].0.tensors, 99);
    trainer.proc.stop().await;
    server.stop().await;
    let _server = serve(address).await;

    let newcomer = Client::start(address, UNTRAINED).await;
    let subscriber = newcomer.subscriber().await;
    let pulled = subscriber.pull().await.unwrap();
    assert_eq!(
        (pulled.version(), pulled.relayed_bytes()),
        (2, model().bytes())
    );
    newcomer.assert_holds(2);

    // The one that was behind catches up, and the only holder left needs nobody.
    let (laggard, lagging) = &generators[0];
    assert_eq!(lagging.pull().next().await.unwrap().version(), 2);
    laggard.assert_holds(2);
    generators.clear();
    assert_eq!(subscriber.pull().await.unwrap().bytes(), 0);
    assert_says(subscriber.pull().next().timeout(BRIEF).await, "deadline");

    let successor = Client::start(address, 5).await;
    let (pulled, _publisher) = tokio::join!(
        subscriber.pull().next().into_future(),
        successor.publisher()
    );
    assert_eq!(pulled.unwrap().version(), 0);
    newcomer.assert_holds(5);
}

#[actix::test]
async fn followers_outlast_trainers_and_start_from_each_other() {
    let address = free_address();
    let _server = serve(address).await;
    let follow = async || {
        let client = Client::start(address, UNTRAINED).await;
        let builder = Subscriber::builder(&client.feed);
        (builder.follow(&client.proc).await.unwrap(), client)
    };

    let (follower, _client) = follow().await;
    let mut last = None;
    for step in [3, 4] {
        let trainer = Client::start(address, step).await;
        let _publisher = trainer.publisher().await;
        let model = match &last {
            Some(last) => follower.after(last).await.unwrap(),
            None => follower.latest().await.unwrap(),
        };
        trainer.proc.stop().await;

        let (newcomer, _client) = follow().await;
        let copy = newcomer.latest().await.unwrap();
        for (name, tensor) in &trainer.tensors {
            let published = tensor.to_vec().unwrap();
            assert!(
                model.bytes(name).unwrap() == published && copy.bytes(name).unwrap() == published
            );
        }
        last = Some(model);
    }
}

#[actix::test]
async fn the_status_has_members_versions_lags_and_pulls() {
    let address = free_address();
    let _server = serve(address).await;
    let trainer = Client::start(address, 0).await;
    let generator = Client::start(address, UNTRAINED).await;
    let publisher = trainer.publisher().await;
    let subscriber = generator.subscriber().await;

    subscriber.pull().await.unwrap();
    publisher.publish().await.unwrap();
    subscriber.fetch().await.unwrap();
    publisher.publish().await.unwrap();

    let store = trainer.store.with_timeout(PATIENCE);
    eventually("the reports came", async || {
        let feed = store.status().await.unwrap().feeds.remove(0);
        feed.version == Some(2) && feed.subscribers[0].fetched == Some(1)
    })
    .await;

    let status = store.status().await.unwrap();
    let reported = &status.feeds[0].subscribers[0];
    let pull = reported.last_pull.as_ref().unwrap();
    assert_eq!((status.members.len(), status.volumes.len()), (2, 1));
    assert_eq!(reported.proc, generator.proc.id().to_string());
    assert_eq!((reported.version, reported.lag), (Some(0), Some(2)));
    assert_eq!((pull.version, pull.bytes), (1, model().bytes()));

    drop((publisher, subscriber));
    generator.proc.stop().await;
    eventually("they were taken off", async || {
        let status = store.status().await.unwrap();
        status.feeds.is_empty() && status.members.len() == 1
    })
    .await;
}
