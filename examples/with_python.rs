//! Shares a store with a Python program: bytes, a state dict, buffer handles and feeds, both ways.
//!
//!     python -m actix_mesh serve 127.0.0.1:7000 &
//!     export ACTIX_MESH_STORE=127.0.0.1:7000
//!     cargo run --example with_python &
//!     python examples/python/with_rust.py

use std::time::Duration;

use actix_mesh::{BoxError, Proc};
use actix_rdma::{Buffer, Handle, Rdma};
use actix_tensor_store::{Dtype, Publisher, StateDict, Store, Subscriber, Tensor, Value};

async fn get_bytes(store: &Store, key: &str) -> Result<Vec<u8>, BoxError> {
    match store.get(key).await? {
        Value::Bytes(bytes) => Ok(bytes),
        _ => Err(format!("{key:?} holds no plain bytes").into()),
    }
}

#[actix::main]
async fn main() -> Result<(), BoxError> {
    let proc = Proc::builder().plugin(Rdma::default()).start().await?;
    let rdma = Rdma::of(&proc)?;
    let store = Store::of(&proc)?;

    // Python publishes last, so its keys are there once its first version is.
    let feed = store.feed("from-python").await?;
    let model = Subscriber::builder(&feed)
        .follow(&proc)
        .await?
        .latest()
        .await?;

    let greeting = get_bytes(&store, "greeting").await?;
    store.put("reply", greeting.to_ascii_uppercase()).await?;

    let theirs = Handle::from_bytes(&get_bytes(&store, "python-buffer").await?)?;
    let mut bytes = rdma
        .read(&theirs, rdma.alloc(theirs.len())?)
        .await?
        .to_vec();
    bytes.reverse();
    let ours = rdma.expose(Buffer::from(bytes)).await?;
    store.put("rust-buffer", ours.handle().to_bytes()).await?;

    let mut state = store.get_state_dict("state").await?;
    state.retain(|_, value| !matches!(value, Value::Encoded { .. }));
    store.put_state_dict("state-without-pickles", state).await?;

    let doubled = model
        .slice::<f32>("weight")?
        .iter()
        .map(|value| 2.0 * value);
    let doubled: Vec<u8> = doubled.flat_map(f32::to_le_bytes).collect();
    let weight = Tensor::new(doubled, Dtype::F32, model.shape("weight")?)?;

    let feed = store.feed("from-rust").await?;
    let tensors = StateDict::from([("weight".to_owned(), weight)]);
    let _publisher = Publisher::builder(&feed).start(&proc, &tensors).await?;

    while !store.exists("done").await? {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    proc.stop().await;
    Ok(())
}
