//! A later release of the service that `tests/suite/builds.rs` calls. It has its own idea of every
//! type.
//!
//! It prints its address, and serves until its input closes.

use actix::prelude::*;
use actix_mesh::{BoxError, Place, Port, Proc, RemoteRecipient, Spawnable, remote};
use serde::{Deserialize, Serialize};

use self::billing::Refund;

#[derive(Debug, Message, Serialize, Deserialize)]
#[rtype(result = "String")]
enum Order {
    Delete,
    Pause,
    Scale(Vec<Option<u32>>),
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Job")]
struct Job {
    #[serde(default)]
    retries: u8,
    id: u64,
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "f32")]
struct Load;

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
struct History(Port<Order>);

mod cache {
    #[derive(actix::Message, serde::Serialize, serde::Deserialize)]
    #[rtype(result = "()")]
    pub struct Reset;
}

mod billing {
    #[derive(actix::Message, serde::Serialize, serde::Deserialize)]
    #[rtype(result = "()")]
    pub struct Refund;
}

/// Adds to the journal, and gives all of it.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Vec<u64>")]
struct Append(u64);

/// Asks for an `Append` to another actor.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Vec<u64>, String>")]
struct Forward {
    to: RemoteRecipient<Append>,
    entry: u64,
}

#[derive(Default)]
struct Journal(Vec<u64>);

impl Actor for Journal {
    type Context = Context<Self>;
}

impl Handler<Append> for Journal {
    type Result = MessageResult<Append>;

    fn handle(&mut self, Append(entry): Append, _: &mut Context<Self>) -> Self::Result {
        self.0.push(entry);
        MessageResult(self.0.clone())
    }
}

impl Handler<Forward> for Journal {
    type Result = ResponseFuture<Result<Vec<u64>, String>>;

    fn handle(&mut self, forward: Forward, _: &mut Context<Self>) -> Self::Result {
        let request = forward.to.send(Append(forward.entry));
        Box::pin(async { request.await.map_err(|error| error.to_string()) })
    }
}

impl Handler<Refund> for Journal {
    type Result = ();

    fn handle(&mut self, _: Refund, _: &mut Context<Self>) {}
}

remote!(Journal: Append, Forward, Refund);

struct Service;

impl Actor for Service {
    type Context = Context<Self>;
}

impl Handler<Order> for Service {
    type Result = String;

    fn handle(&mut self, order: Order, _: &mut Context<Self>) -> String {
        format!("{order:?}")
    }
}

impl Handler<Job> for Service {
    type Result = MessageResult<Job>;

    fn handle(&mut self, job: Job, _: &mut Context<Self>) -> Self::Result {
        MessageResult(Job {
            retries: 3,
            id: job.id + u64::from(job.retries),
        })
    }
}

impl Handler<Load> for Service {
    type Result = f32;

    fn handle(&mut self, _: Load, _: &mut Context<Self>) -> f32 {
        0.5
    }
}

impl Handler<History> for Service {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, History(port): History, _: &mut Context<Self>) -> Self::Result {
        Box::pin(async {
            if port.send(Order::Pause).await.is_ok() {
                port.close();
            }
        })
    }
}

impl Handler<cache::Reset> for Service {
    type Result = ();

    fn handle(&mut self, _: cache::Reset, _: &mut Context<Self>) {}
}

impl Spawnable for Service {
    type Args = Order;

    async fn build(order: Order, _: Place) -> Result<Self, BoxError> {
        match order {
            Order::Pause => Ok(Self),
            other => Err(format!("it was built with {other:?}").into()),
        }
    }
}

remote!(Service as "builds::Service": Order, Job, Load, History, cache::Reset);

#[actix::main]
async fn main() -> Result<(), BoxError> {
    let proc = Proc::builder().actor::<Service>().start().await?;
    proc.export("service", Service.start())?;
    proc.export("journal", Journal::default().start())?;

    println!("{}", proc.id().address());
    tokio::task::spawn_blocking(|| std::io::stdin().read_line(&mut String::new())).await??;
    Ok(())
}
