//! Programs that were built apart. The other one is `src/bin/newer.rs`.

use std::process::Stdio;

use actix::prelude::*;
use actix_mesh::{
    ActorId, BoxError, Fault, Place, Port, Proc, ProcId, ProcMesh, Shape, Spawnable, ValueMesh,
    remote,
};
use actix_mesh_integration::{
    data::{Kind, checksum},
    other_build::OtherBuild,
    owner::Checksums,
    rig::{Rig, Setup, builder},
};
use actix_rdma::{Rdma, Transport};
use futures_util::TryStreamExt;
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
