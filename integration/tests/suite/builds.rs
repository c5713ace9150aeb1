//! Programs that were built apart. The other one is `src/bin/newer.rs`.

use std::{process::Stdio, time::Duration};

use actix::prelude::*;
use actix_mesh::{
    ActorId, BoxError, Error, Fault, Place, Port, Proc, ProcId, ProcMesh, RemoteRecipient, Shape,
    Spawnable, ValueMesh, remote,
};
use actix_mesh_integration::{
    data::{Kind, checksum},
    net::free_address,
    other_build::OtherBuild,
    owner::Checksums,
    process::{PATIENCE, Process},
    rig::{Rig, Setup, builder},
};
use actix_rdma::{Rdma, Transport};
use futures_util::{TryStreamExt, future::join_all};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader};

#[derive(Debug, PartialEq, Message, Serialize, Deserialize)]
#[rtype(result = "String")]
pub enum Order {
    Pause,
    Delete,
    Scale(Vec<Option<f32>>),
}

#[derive(Debug, PartialEq, Message, Serialize, Deserialize)]
#[rtype(result = "Job")]
struct Job {
    id: u64,
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "u32")]
struct Load;

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
struct History(Port<Order>);

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
struct Reset;

/// Declares an actor that only ever runs in the other program.
macro_rules! declare {
    ($($message:ident),*) => {
        pub struct Service;

        impl Actor for Service {
            type Context = Context<Self>;
        }

        impl Spawnable for Service {
            type Args = Order;

            async fn build(_: Order, _: Place) -> Result<Self, BoxError> {
                Ok(Self)
            }
        }

        $(impl Handler<$message> for Service {
            type Result = MessageResult<$message>;

            fn handle(&mut self, _: $message, _: &mut Context<Self>) -> Self::Result {
                unreachable!("it runs in the other program")
            }
        })*

        remote!(Service: $($message),*);
    };
}

declare!(Order, Job, Load, History, Reset);

mod billing {
    use super::*;

    declare!(Order);
}

struct Newer {
    client: Proc,
    id: ProcId,
    _process: tokio::process::Child,
}

impl Newer {
    async fn start() -> Self {
        let secret = fastrand::u128(..).to_string();
        let mut process = tokio::process::Command::new(env!("CARGO_BIN_EXE_newer"))
            .env("ACTIX_MESH_SECRET", &secret)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let address = lines.next_line().await.unwrap().unwrap();

        let client = Proc::builder().secret(&secret).start().await.unwrap();
        Self {
            id: client.connect(address).await.unwrap(),
            client,
            _process: process,
        }
    }

    fn mesh(&self) -> ProcMesh {
        let shape = Shape::new([("procs", 1)]).unwrap();
        ProcMesh::new(&self.client, ValueMesh::new(shape, vec![self.id]).unwrap())
    }
}

#[track_caller]
fn assert_says(error: impl ToString, parts: &[&str]) {
    let text = error.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "{text}");
}

#[actix::test]
async fn what_differs_is_read_rightly_or_refused_by_name() {
    let newer = Newer::start().await;
    let service = newer
        .client
        .lookup::<Service>(newer.id, "service")
        .await
        .unwrap();

    assert_eq!(service.send(Order::Pause).await.unwrap(), "Pause");
    assert_eq!(service.send(Job { id: 7 }).await, Ok(Job { id: 7 }));
    let history: Vec<Order> = service.stream(History).try_collect().await.unwrap();
    assert_eq!(history, [Order::Pause]);

    let cast = newer
        .mesh()
        .actors::<Service>("service")
        .call(&Order::Delete)
        .await;
    assert_eq!(cast.transpose().unwrap().values(), ["Delete"]);

    let error = service
        .send(Order::Scale(vec![None, Some(0.5)]))
        .await
        .unwrap_err();
    assert!(matches!(error.fault(), Fault::Encoding(_)) && error.is_undelivered());
    assert_says(
        error,
        &["Order, at ::Scale[1], f32 was sent, and the reader has u32"],
    );

    let error = service.send(Load).await.unwrap_err();
    assert!(!error.is_undelivered());
    assert_says(error, &["Load to", "f32 was sent, and the reader has u32"]);

    let error = service.send(Reset).await.unwrap_err();
    assert_says(error, &["Reset to", "\"cache::Reset\""]);
}

#[actix::test]
async fn an_actor_is_known_by_its_whole_name() {
    const BOTH: &[&str] = &["builds::Service", "builds::billing::Service"];
    let newer = Newer::start().await;

    let found = newer
        .client
        .lookup::<billing::Service>(newer.id, "service")
        .await;
    assert_says(found.unwrap_err(), BOTH);
    let unchecked = newer
        .client
        .addr::<billing::Service>(ActorId::new(newer.id, "service"));
    assert_says(unchecked.send(Order::Delete).await.unwrap_err(), BOTH);

    let spawned = newer
        .mesh()
        .spawn::<billing::Service>("billing", &Order::Pause)
        .await;
    assert_says(spawned.unwrap_err(), BOTH);
}

#[actix::test]
async fn a_constructor_gets_the_arguments_that_were_sent() {
    let newer = Newer::start().await;
    let procs = newer.mesh();
    procs
        .spawn::<Service>("paused", &Order::Pause)
        .await
        .unwrap();

    let spawned = procs
        .spawn::<Service>("scaled", &Order::Scale(vec![Some(0.5)]))
        .await;
    assert_says(spawned.unwrap_err(), &["its arguments", "f32 was sent"]);
}

#[actix::test]
async fn buffers_cross_builds() {
    let program = builder(Rdma::default()).enter();
    let copy = OtherBuild::of(&std::env::current_exe().unwrap()).unwrap();
    let this_test = std::thread::current().name().unwrap().to_owned();
    let program = program.command(
        copy.path(),
        [&this_test, "--exact", "--nocapture", "--quiet"],
    );
    let rig = Rig::start_with(Setup::new(Transport::Shm, Kind::Allocated), program).await;

    let remote = rig.expose(100_003, 1, true).await;
    let local = rig.local(100_003, 2);
    rig.rdma.write(&remote, local.clone()).await.unwrap();
    let handles = vec![remote];
    assert_eq!(
        rig.owner.send(Checksums { handles }).await,
        Ok(vec![checksum(&local)])
    );
    rig.proc.stop().await;
}

// The rest are clients that have the messages of the other program's `Journal`, but not its type.

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Vec<u64>")]
struct Append(u64);

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Vec<u64>, String>")]
struct Forward<M> {
    to: RemoteRecipient<M>,
    entry: u64,
}

mod cache {
    #[derive(actix::Message, serde::Serialize, serde::Deserialize)]
    #[rtype(result = "()")]
    pub struct Reset;

    #[derive(actix::Message, serde::Serialize, serde::Deserialize)]
    #[rtype(result = "()")]
    pub struct Refund;
}

/// A fixed address, at which the other program can be started again and again.
struct Site {
    address: String,
    secret: String,
}

impl Site {
    fn new(secret: &str) -> Self {
        Self {
            address: free_address().to_string(),
            secret: secret.to_owned(),
        }
    }

    fn serve(&self) -> tokio::process::Child {
        tokio::process::Command::new(env!("CARGO_BIN_EXE_newer"))
            .env("ACTIX_MESH_SECRET", &self.secret)
            .env("ACTIX_MESH_BIND", &self.address)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .unwrap()
    }

    async fn journal<M: actix_mesh::RemoteMessage>(&self, client: &Proc) -> RemoteRecipient<M> {
        let lookup = client.recipient(&self.address, "journal");
        lookup.timeout(PATIENCE).await.unwrap()
    }
}

async fn client_and_site(liveness: Duration) -> (Proc, Site) {
    let secret = fastrand::u128(..).to_string();
    let client = Proc::builder().secret(&secret).liveness(liveness);
    (client.start().await.unwrap(), Site::new(&secret))
}

#[actix::test]
async fn a_recipient_waits_for_its_server_and_follows_a_restart() {
    let (client, site) = client_and_site(PATIENCE).await;
    let early = client.recipient::<Append>(&site.address, "journal");
    let error = early.timeout(Duration::from_millis(50)).await.unwrap_err();
    assert!(matches!(error, Error::NotFound { .. }), "{error}");

    let (journal, mut server) =
        tokio::join!(site.journal::<Append>(&client), async { site.serve() });
    let plain = journal.recipient().unwrap();
    assert_eq!(journal.send(Append(1)).await.unwrap(), [1]);

    let first = client.connect(&site.address).await.unwrap();
    server.kill().await.unwrap();
    client.ended(first).await;

    let hasty = journal.send(Append(2)).timeout(Duration::from_millis(50));
    let error = hasty.await.unwrap_err();
    assert!(matches!(error.fault(), Fault::Timeout(_)) && error.is_undelivered());
    assert_says(error, &["not back at", &site.address]);
    drop(journal.send(Append(3)));

    // These wait in call order, whichever method sent them, and though nobody polls them yet.
    let entries = Vec::from_iter((0..100).map(|_| fastrand::u64(..)));
    let mut calls = Vec::new();
    let mut posts = Vec::new();
    for (index, &entry) in entries.iter().enumerate() {
        match index % 3 {
            0 => calls.push(journal.send(Append(entry)).timeout(PATIENCE)),
            1 => posts.push(journal.clone().post(Append(entry)).timeout(PATIENCE)),
            _ => journal.do_send(Append(entry)),
        }
    }

    let _server = site.serve();
    assert_eq!(calls.pop().unwrap().await.unwrap(), entries);
    assert!(join_all(posts).await.iter().all(Result::is_ok));
    assert_eq!(plain.send(Append(4)).await.unwrap().len(), 101);
    assert_eq!(client.stats().undelivered, 0);
}

#[actix::test]
async fn a_recipient_repeats_nothing_for_a_server_that_was_declared_dead() {
    let (client, site) = client_and_site(Duration::from_secs(2)).await;
    let server = site.serve();
    let process = Process(server.id().unwrap());
    let journal = site.journal::<Append>(&client).await;
    assert_eq!(journal.send(Append(1)).await.unwrap(), [1]);

    process.suspend().await;
    let error = journal.send(Append(2)).await.unwrap_err();
    assert!(!error.is_undelivered(), "{error}");

    let waiting = journal.send(Append(3)).timeout(PATIENCE);
    process.resume();
    let entries = waiting.await.unwrap();
    assert!(entries == [1, 3] || entries == [1, 2, 3], "{entries:?}");
}

#[actix::test]
async fn a_recipient_travels_to_another_program() {
    let (client, near) = client_and_site(PATIENCE).await;
    let far = Site::new(&near.secret);
    let _servers = [near.serve(), far.serve()];

    let to = far.journal::<Append>(&client).await;
    let lookup = client.recipient(&near.address, "journal").timeout(PATIENCE);
    let forward = lookup.message("Forward").await.unwrap();
    let entry = fastrand::u64(..);
    let forwarded = forward.send(Forward { to, entry }).await.unwrap();
    assert_eq!(forwarded, Ok(vec![entry]));

    // The other program would send its `Append` through this one.
    let to = client
        .recipient::<Job>(&far.address, "service")
        .await
        .unwrap();
    let lookup = client.recipient(&near.address, "journal");
    let forward = lookup.message("Forward").await.unwrap();
    let error = forward.send(Forward { to, entry }).await.unwrap_err();
    assert_says(error, &["not delivered", "builds::Job", "newer::Append"]);
}

#[actix::test]
async fn a_recipient_reaches_only_the_message_that_was_meant() {
    let newer = Newer::start().await;
    let client = &newer.client;
    let address = newer.id.address();

    let reset = client.recipient(address, "service").await.unwrap();
    reset.send(cache::Reset).await.unwrap();

    // The other program lists its `billing::Refund` as a bare `Refund`.
    let found = client.recipient::<cache::Refund>(address, "journal").await;
    assert_says(found.unwrap_err(), &["cache::Refund", "billing::Refund"]);
    let found = client.recipient::<Reset>(address, "service").await;
    assert_says(found.unwrap_err(), &["builds::Reset", "\"cache::Reset\""]);

    let lookup = client.recipient(address, "service");
    let named = lookup.message("cache::Reset").await.unwrap();
    named.send(Reset).await.unwrap();

    let order = client.recipient(address, "service").await.unwrap();
    assert_eq!(order.send(Order::Pause).await.unwrap(), "Pause");
    let scaled = order.send(Order::Scale(vec![Some(0.5)])).await;
    assert_says(scaled.unwrap_err(), &["not delivered", "f32 was sent"]);
}
