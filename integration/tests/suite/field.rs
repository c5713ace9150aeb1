//! Floods, stalls and sheer size, as users of similar systems have met them. Those named `slow_`
//! are at full size.

use std::time::{Duration, Instant};

use actix::prelude::*;
use actix_mesh::{
    ActorMesh, BoxError, Fault, MAX_MESSAGE_SIZE, Place, Shape, Spawnable, ValueMesh, remote,
};
use actix_mesh_integration::{
    data::{Kind, checksum, random},
    owner::{Echo, Expose, Inspect, Note, Owner, TakeNotes},
    process::{PATIENCE, Process, eventually},
    rig::{Rig, Setup, builder, local_owner, spawn_owner, spawn_proc},
    weights::{self, Model, member},
};
use actix_rdma::{ErrorKind, Rdma, Transport};
use actix_tensor_store::Feed;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::alone::passed_alone;

/// Takes a while over each message.
struct Plodder(Duration);

impl Actor for Plodder {
    type Context = Context<Self>;
}

impl Spawnable for Plodder {
    type Args = Duration;

    async fn build(pause: Duration, _: Place) -> Result<Self, BoxError> {
        Ok(Self(pause))
    }
}

#[derive(Clone, Message, serde::Serialize, serde::Deserialize)]
#[rtype(result = "u32")]
struct Digest(String);

impl Handler<Digest> for Plodder {
    type Result = u32;

    fn handle(&mut self, Digest(text): Digest, _: &mut Context<Self>) -> u32 {
        std::thread::sleep(self.0);
        crc32fast::hash(text.as_bytes())
    }
}

remote!(Plodder: Digest);

fn digest(len: usize) -> Digest {
    let mut bytes = random(len, 1);
    for byte in &mut bytes {
        *byte &= 0x7f;
    }

    Digest(String::from_utf8(bytes).unwrap())
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

#[actix::test]
async fn a_call_after_a_one_way_send_waits_for_no_delayed_ack() {
    let rig = Rig::start(Setup::new(Transport::Tcp, Kind::Foreign)).await;
    let mut times = Vec::new();
    for payload in 1..=1000 {
        let start = Instant::now();
        rig.owner.do_send(Note { payload });
        assert_eq!(rig.owner.send(Echo { payload }).await, Ok(payload));

        times.push(start.elapsed());
    }
    assert_eq!(rig.owner.send(TakeNotes {}).await, Ok(1000));
    assert!(median(times) < Duration::from_millis(35));
}

#[actix::test]
async fn a_flood_at_a_slow_actor_is_bounded_at_both_ends() {
    if passed_alone() {
        return;
    }

    let proc = builder(Rdma::default())
        .actor::<Plodder>()
        .start()
        .await
        .unwrap();
    let procs = spawn_proc(&proc, &[]).await;
    let slow = procs
        .spawn::<Plodder>("slow", &Duration::from_millis(1))
        .at_rank(0)
        .await
        .unwrap();
    let quick = procs.spawn::<Owner>("quick", &()).at_rank(0).await.unwrap();
    let ends = [Process::current(), quick.send(Inspect {}).await.unwrap().0];
    let before = ends.map(|end| end.memory("VmHWM"));

    let message = digest(4096);
    let start = Instant::now();
    let mut calls = Vec::new();

    while start.elapsed() < Duration::from_secs(5) {
        // It must be refused some time, unless this thread is slower than the actor.
        let refusal = (0..200_000).find_map(|_| slow.try_send(message.clone()).err());
        assert_eq!(
            refusal.as_ref().map(|error| error.fault()),
            Some(&Fault::Full)
        );
        let asked = Instant::now();
        assert_eq!(quick.send(Echo { payload: 7 }).await, Ok(7));

        calls.push(asked.elapsed());
    }

    let [sender, receiver] =
        [0, 1].map(|end| ends[end].memory("VmHWM").saturating_sub(before[end]) >> 20);
    println!("the sender grew by {sender} MiB, and the receiver by {receiver} MiB");
    // The sender holds back 64 MiB, in buffers of up to twice their contents, and 4 MiB are on
    // their way.
    assert!(sender < 160 && receiver < 32);
    assert!(
        median(calls) < Duration::from_millis(500),
        "the slow actor's mailbox holds a second of work"
    );

    ends[1].kill();
}

async fn large_messages_starve_no_heartbeat(len: usize, buffer: usize) {
    // In one process, a stall of the whole machine stops both clocks.
    let described = builder(Rdma::default())
        .secret("large")
        .liveness(Duration::from_secs(4));
    let client = described.clone().start().await.unwrap();
    let server = described.start().await.unwrap();
    // The queue outlasts the liveness limit on any machine.
    let plodder = server
        .start_actor("plodder", || async {
            Ok(Plodder(Duration::from_millis(200)))
        })
        .await
        .unwrap();
    let plodder = client.addr::<Plodder>(plodder.id().clone());
    let owner = client.addr::<Owner>(local_owner(&server, "owner").await.id().clone());

    let message = digest(len);
    let expected = crc32fast::hash(message.0.as_bytes());
    let copies = ValueMesh::new(
        Shape::new([("copies", 25)]).unwrap(),
        vec![plodder.clone(); 25],
    )
    .unwrap();
    let queued = ActorMesh::from(copies).call(&message);
    let expose = Expose {
        kind: Kind::Allocated,
        sizes: vec![buffer],
        seed: 2,
        writable: false,
    };
    let remote = owner.send(expose).await.unwrap().remove(0);
    let rdma = Rdma::of(&client).unwrap();
    let local = rdma
        .read(&remote, Kind::Allocated.make(&rdma, buffer, 3))
        .await
        .unwrap();
    assert_eq!(checksum(&local), crc32fast::hash(&random(buffer, 2)));
    assert_eq!(queued.await.transpose().unwrap().values(), [expected; 25]);

    let error = plodder
        .send(Digest(digest(1 << 20).0.repeat(MAX_MESSAGE_SIZE >> 20)))
        .await
        .unwrap_err();
    assert!(
        error.fault() == &Fault::TooLarge && error.is_undelivered(),
        "{error}"
    );
    assert_eq!(plodder.send(message).await, Ok(expected));
}

#[actix::test]
async fn a_queue_of_large_messages_starves_no_heartbeat() {
    if !passed_alone() {
        large_messages_starve_no_heartbeat(8 << 20, 64 << 20).await;
    }
}

#[actix::test]
#[ignore = "moves 7 GiB"]
async fn slow_a_queue_of_the_largest_messages_starves_no_heartbeat() {
    if !passed_alone() {
        large_messages_starve_no_heartbeat(MAX_MESSAGE_SIZE - 8, 1 << 30).await;
    }
}

#[actix::test]
#[ignore = "takes 3 GiB of memory"]
async fn slow_a_gibibyte_read_from_a_stopped_owner_ends_on_time_and_stays_quiet() {
    const LEN: usize = 1 << 30;
    const DEADLINE: Duration = Duration::from_secs(2);
    let rig = Rig::start(Setup::new(Transport::Tcp, Kind::Allocated)).await;
    let remote = rig.expose(LEN, 1, false).await;
    let (owner, _) = rig.inspect().await;
    let local = rig.local(LEN, 2);
    let first_word = || local.slice(..8).unwrap().to_vec().unwrap();

    let error = loop {
        local.write_at(0, &random(8, 2)).unwrap();
        let start = Instant::now();
        let reading = rig
            .rdma
            .read(&remote, local.clone())
            .timeout(DEADLINE)
            .start();
        eventually("the read began", async || {
            first_word() != random(8, 2) || start.elapsed() > DEADLINE
        })
        .await;
        owner.suspend().await;
        if let Err(failed) = reading.await {
            assert!(
                (DEADLINE..2 * DEADLINE).contains(&start.elapsed()),
                "{:?}",
                start.elapsed()
            );
            break failed.error;
        }

        // It was over before the owner stopped.
        owner.resume();
    };
    assert_eq!(error.kind(), &ErrorKind::Timeout(DEADLINE));

    let at_the_end = checksum(&local);
    owner.resume();
    let again = rig
        .rdma
        .read(&remote, rig.local(LEN, 3))
        .timeout(PATIENCE)
        .await
        .unwrap();
    assert_eq!(
        (checksum(&again), checksum(&local)),
        (rig.remote_checksum(&remote).await, at_the_end)
    );
}

#[actix::test]
async fn a_killed_owner_is_gone_within_a_second_whatever_the_deadline() {
    let described = |rdma| builder(rdma).secret("killed");
    let launcher = described(Rdma::default()).start().await.unwrap();
    let cases = [
        (Transport::Shm, false),
        (Transport::Shm, true),
        (Transport::Tcp, false),
        (Transport::Tcp, true),
    ];

    for (transport, was_used) in cases {
        // Unlike the launcher, this proc is not told of the exit.
        let reader = described(Rdma::default().transports([transport]))
            .start()
            .await
            .unwrap();
        let rdma = Rdma::of(&reader).unwrap();
        let mut times = Vec::new();

        for _ in 0..3 {
            let owner = spawn_owner(&launcher, &[]).await;
            let expose = Expose {
                kind: Kind::Allocated,
                sizes: vec![4096],
                seed: 1,
                writable: false,
            };
            let remote = owner.send(expose).await.unwrap().remove(0);
            let read = || {
                rdma.read(&remote, Kind::Foreign.make(&rdma, 4096, 2))
                    .timeout(Duration::from_secs(60))
            };
            if was_used {
                read().await.unwrap();
            }

            owner.send(Inspect {}).await.unwrap().0.kill();

            let killed = Instant::now();
            let mut failure = None;
            eventually("a read failed", async || {
                failure = read().await.err().map(|failed| failed.error);
                failure.is_some()
            })
            .await;
            times.push(killed.elapsed());
            assert!(
                matches!(failure.as_ref().unwrap().kind(), ErrorKind::OwnerGone(_)),
                "{failure:?}"
            );
        }
        // A loaded machine can delay any one of them.
        assert!(
            times.iter().any(|time| *time < Duration::from_secs(1)),
            "{transport}: {times:?}"
        );
    }
}

async fn few_and_many_tensors_sync_with_few_descriptors(bytes: usize, cases: &[(usize, &str)]) {
    // Spawned procs inherit it.
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: Some(1024),
            maximum: Some(1024),
        },
    )
    .unwrap();
    let proc = weights::builder(Rdma::default()).start().await.unwrap();
    for &(count, transports) in cases {
        let model = Model {
            sizes: vec![bytes / count / 2 * 2; count],
            kind: Kind::Allocated,
        };
        let feed = Feed::start(&proc, &format!("{count} by {transports}"))
            .await
            .unwrap();
        let trainer = weights::spawn_member(&proc, &model, 0, transports).await;
        let generator = weights::spawn_member(&proc, &model, 1000, transports).await;
        let publish = member::Publish {
            feed: feed.clone(),
            mode: member::Mode::Direct,
            rank: 0,
            ranks: 1,
            step: 0,
        };
        trainer.send(publish).await.unwrap().unwrap();
        let subscribe = member::Subscribe {
            feed,
            relay_patience: None,
        };
        generator.send(subscribe).await.unwrap().unwrap();

        let mut held = Vec::new();
        for _ in 0..2 {
            let train = member::Train {
                change: member::Change::Step,
                times: 1,
            };
            trainer.send(train).await.unwrap().unwrap();
            generator
                .send(member::Pull { next: false })
                .await
                .unwrap()
                .unwrap();
            let sums = tokio::join!(
                trainer.send(member::Checksums {}),
                generator.send(member::Checksums {})
            );
            assert!(sums.0.unwrap() == sums.1.unwrap());

            for end in [&trainer, &generator] {
                let (process, stats) = end.send(member::Inspect {}).await.unwrap();
                assert!(process.descriptors() < 100);
                held.push((process, stats.exposures, stats.registrations));
            }
        }
        assert_eq!(held[..2], held[2..]);

        for (process, ..) in &held[..2] {
            process.kill();
        }
    }
}

#[actix::test]
async fn a_model_in_37_000_tensors_syncs_with_1024_descriptors() {
    if !passed_alone() {
        few_and_many_tensors_sync_with_few_descriptors(4 << 20, &[(37_000, "shm")]).await;
    }
}

#[actix::test]
#[ignore = "takes 3 GiB of memory"]
async fn slow_a_gibibyte_in_37_000_tensors_syncs_with_1024_descriptors() {
    if !passed_alone() {
        few_and_many_tensors_sync_with_few_descriptors(
            1 << 30,
            &[(8, "shm"), (37_000, "shm"), (37_000, "tcp")],
        )
        .await;
    }
}
