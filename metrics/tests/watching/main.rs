//! What a subscriber of `tracing` and a scrape see of real ops. The tests share a process, and so
//! a scrape has the procs of all of them: each looks only at its own.

mod collectives;
mod endpoint;
mod progress;
mod store;
mod traces;
mod transfers;

use std::time::Duration;

use actix_mesh::Proc;
use actix_mesh_metrics::{Labels, Scope, gather_within};
use actix_rdma::{Rdma, Transport};
use actix_tensor_store::{Dtype, StateDict, Tensor};

const PATIENCE: Duration = Duration::from_secs(120);

async fn start(transport: Transport) -> Proc {
    traces::listen();
    let rdma = Rdma::default().transports([transport]);
    let builder = Proc::builder().secret("shared").plugin(rdma);
    builder.start().await.unwrap()
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::fill(&mut bytes);
    bytes
}

fn model(bytes: Vec<u8>) -> StateDict {
    let shape = [bytes.len()];
    StateDict::from([("w".into(), Tensor::new(bytes, Dtype::U8, &shape).unwrap())])
}

/// What one proc has now for `actix_mesh_NAME`.
async fn value(proc: &Proc, name: &str, labels: Labels<'_>) -> Option<usize> {
    let address = proc.id().address().to_string();
    let labels = [labels, &[("proc", &address)]].concat();

    let snapshot = gather_within(Scope::Process, PATIENCE).await;
    let sum = snapshot.sum(&format!("actix_mesh_{name}"), &labels);
    sum.map(|sum| sum as usize)
}

/// For a count that follows from a message which may still be on its way.
async fn reaches(proc: &Proc, name: &str, labels: Labels<'_>, expected: usize) {
    let rise = async {
        while value(proc, name, labels).await < Some(expected) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    let _ = tokio::time::timeout(PATIENCE, rise).await;
    assert_eq!(value(proc, name, labels).await, Some(expected), "{name}");
}
