//! A later release of the service that `tests/suite/builds.rs` calls. It has its own idea of every
//! type.
//!
//! It prints its address, and serves until its input closes.

use actix::prelude::*;
use actix_mesh::{BoxError, Place, Port, Proc, Spawnable, remote};
use serde::{Deserialize, Serialize};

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

    println!("{}", proc.id().address());
    tokio::task::spawn_blocking(|| std::io::stdin().read_line(&mut String::new())).await??;
    Ok(())
}
