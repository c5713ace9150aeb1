//! Bare handles: one actor exposes memory, and an actor in another process reads it.
//!
//!     cargo run --release --example handles

use actix::prelude::*;
use actix_mesh::{BoxError, Place, Proc, Spawnable, remote};
use actix_rdma::{Error, Handle, Rdma, RdmaClient};
use serde::{Deserialize, Serialize};

/// Asks for the sum of some bytes. The message holds only their handle.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<u64, Error>")]
struct Sum(Handle);

struct Reader(RdmaClient);

impl Actor for Reader {
    type Context = Context<Self>;
}

impl Spawnable for Reader {
    type Args = ();

    async fn build((): (), place: Place) -> Result<Self, BoxError> {
        Ok(Self(Rdma::of(place.proc())?))
    }
}

impl Handler<Sum> for Reader {
    type Result = ResponseFuture<Result<u64, Error>>;

    fn handle(&mut self, Sum(handle): Sum, _: &mut Context<Self>) -> Self::Result {
        let rdma = self.0.clone();
        Box::pin(async move {
            let bytes = rdma.read(&handle, rdma.alloc(handle.len())?).await?;
            Ok(bytes.iter().copied().map(u64::from).sum())
        })
    }
}

remote!(Reader: Sum);

#[actix::main]
async fn main() -> Result<(), BoxError> {
    let proc = Proc::builder()
        .plugin(Rdma::default())
        .actor::<Reader>()
        .start()
        .await?;
    let readers = proc
        .spawn([("readers", 1)])
        .await?
        .spawn::<Reader>("reader", &())
        .await?;
    let (reader, rdma) = (readers.one()?, Rdma::of(&proc)?);

    let mut weights = rdma.expose(rdma.alloc(1 << 20)?).await?;
    let handle = weights.handle();
    for step in 1..=3 {
        let mut next = weights.update().await;
        next.fill(step);
        let version = next.commit();
        let sum = reader.send(Sum(handle.clone())).await??;
        assert_eq!(sum, u64::from(step) << 20);
        println!("version {version} sums to {sum}");
    }

    weights.revoke().await?;
    println!(
        "after revoke: {}",
        reader
            .send(Sum(handle))
            .await?
            .expect_err("the handle is dead")
    );
    proc.stop().await;
    Ok(())
}

#[test]
fn it_runs() {
    main().unwrap();
}
