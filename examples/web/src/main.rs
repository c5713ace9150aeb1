//! An actix-web service that answers from weights which it hot-swaps from a trainer in another
//! process.
//!
//!     cargo run --release -p actix-mesh-web-example
//!     curl http://127.0.0.1:8080/score/42
//!     curl http://127.0.0.1:8080/metrics
//!
//! New weights are read into a fresh buffer and swapped in whole, so no request waits, fails or
//! sees a mixture.

use std::{net::TcpListener, sync::Arc, time::Duration};

use actix::prelude::*;
use actix_mesh::{BoxError, Place, Proc, Spawnable, remote};
use actix_rdma::{Buffer, Exposure, Handle, Rdma};
use actix_web::{App, HttpResponse, HttpServer, web};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

const WEIGHTS: usize = 4 << 20;

/// Stands in for training: every weight depends on the version, so a mixture would show.
fn weight(version: u64, index: usize) -> u8 {
    (version as usize * 31 + index * 7) as u8
}

struct Trainer(Option<Exposure>);

impl Actor for Trainer {
    type Context = Context<Self>;
}

impl Spawnable for Trainer {
    type Args = ();

    async fn build((): (), place: Place) -> Result<Self, BoxError> {
        let rdma = Rdma::of(place.proc())?;
        Ok(Self(Some(rdma.expose(rdma.alloc(WEIGHTS)?).await?)))
    }
}

/// Takes a step, and gives the weights' handle and version.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "(Handle, u64)")]
struct Step;

impl Handler<Step> for Trainer {
    type Result = AtomicResponse<Self, (Handle, u64)>;

    fn handle(&mut self, _: Step, _: &mut Context<Self>) -> Self::Result {
        let mut weights = self.0.take().expect("steps run one at a time");
        let step = async {
            let version = weights.version() + 1;
            let mut next = weights.update().await;
            next.iter_mut()
                .enumerate()
                .for_each(|(index, byte)| *byte = weight(version, index));
            next.commit();
            weights
        };
        AtomicResponse::new(Box::pin(step.into_actor(self).map(|weights, this, _| {
            let weights = this.0.insert(weights);
            (weights.handle(), weights.version())
        })))
    }
}

remote!(Trainer: Step);

struct Model {
    version: u64,
    weights: Buffer,
}

type Current = watch::Receiver<Arc<Model>>;

async fn score(current: web::Data<Current>, index: web::Path<usize>) -> String {
    let model = current.borrow().clone();
    format!(
        "version {} score {}\n",
        model.version,
        model.weights[*index % WEIGHTS]
    )
}

/// For Prometheus. It covers the trainer's process too.
async fn metrics() -> HttpResponse {
    HttpResponse::Ok()
        .content_type(actix_mesh_metrics::CONTENT_TYPE)
        .body(actix_mesh_metrics::gather().await.to_text())
}

async fn serve(proc: Proc, listener: TcpListener) -> Result<(), BoxError> {
    let trainers = proc
        .spawn([("trainers", 1)])
        .await?
        .spawn::<Trainer>("trainer", &())
        .await?;
    let rdma = Rdma::of(&proc)?;
    let pull = async || -> Result<Arc<Model>, BoxError> {
        let (handle, version) = trainers.one()?.send(Step).await?;
        Ok(Arc::new(Model {
            version,
            weights: rdma
                .read(&handle, rdma.alloc(WEIGHTS)?)
                .version(version)
                .await?,
        }))
    };
    let (swap, current) = watch::channel(pull().await?);
    let keep_fresh = async {
        loop {
            tokio::time::sleep(Duration::from_millis(20)).await;
            match pull().await {
                Ok(model) => drop(swap.send_replace(model)),
                Err(error) => break eprintln!("keeping the last weights: {error}"),
            }
        }
        std::future::pending().await
    };
    let app = move || {
        App::new()
            .app_data(web::Data::new(current.clone()))
            .route("/score/{index}", web::get().to(score))
            .route("/metrics", web::get().to(metrics))
    };
    // actix-web handles Ctrl-C, and finishes its requests first.
    tokio::select! {
        served = HttpServer::new(app).workers(2).listen(listener)?.run() => served?,
        () = keep_fresh => {}
    }
    proc.stop().await;
    Ok(())
}

async fn start() -> Result<Proc, actix_mesh::Error> {
    Proc::builder()
        .plugin(Rdma::default())
        .actor::<Trainer>()
        .start()
        .await
}

#[actix::main]
async fn main() -> Result<(), BoxError> {
    let proc = start().await?;
    let listener = TcpListener::bind(
        std::env::args()
            .nth(1)
            .as_deref()
            .unwrap_or("127.0.0.1:8080"),
    )?;
    println!("try http://{}/score/42", listener.local_addr()?);
    serve(proc, listener).await
}

#[actix::test]
async fn no_request_is_dropped_while_weights_are_swapped() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let (proc, listener) = (
        start().await.unwrap(),
        TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    let address = listener.local_addr().unwrap();
    let ask_through_swaps = async {
        let mut versions = std::collections::BTreeSet::new();
        for index in (0..).step_by(40_961) {
            let (mut socket, mut answer) = (
                tokio::net::TcpStream::connect(address).await.unwrap(),
                String::new(),
            );
            socket
                .write_all(format!("GET /score/{index} HTTP/1.0\r\n\r\n").as_bytes())
                .await
                .unwrap();
            socket.read_to_string(&mut answer).await.unwrap();
            let [.., "version", version, "score", score] =
                answer.split_whitespace().collect::<Vec<_>>()[..]
            else {
                panic!("{answer}")
            };
            assert_eq!(
                score.parse(),
                Ok(weight(version.parse().unwrap(), index % WEIGHTS))
            );
            if versions.insert(version.to_owned()) && versions.len() == 10 {
                break;
            }
        }

        let mut socket = tokio::net::TcpStream::connect(address).await.unwrap();
        let request = b"GET /metrics HTTP/1.0\r\n\r\n";
        socket.write_all(request).await.unwrap();
        let mut answer = String::new();
        socket.read_to_string(&mut answer).await.unwrap();
        assert_eq!(
            answer.matches("\nactix_mesh_proc_up{").count(),
            2,
            "{answer}"
        );
    };
    tokio::select! {
        served = serve(proc, listener) => panic!("the service ended: {served:?}"),
        () = ask_through_swaps => {}
    }
}
