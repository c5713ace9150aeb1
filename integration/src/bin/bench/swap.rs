//! How long requests wait while a service behind a slow link takes new weights. It needs root.
//!
//! One host has a store and a trainer. The other has an actix-web service, and a client that sends
//! it one request after another. Each request looks at both ends of every tensor, where the trainer
//! has written the version.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use actix_mesh::{BoxError, Proc};
use actix_mesh_integration::weights::{Model, shaped::Hosts};
use actix_rdma::{Rdma, Transport};
use actix_tensor_store::{Error, Follower, Publisher, StateDict, Store, Subscriber};
use actix_web::{App, HttpResponse, HttpServer, web};

use crate::report::{ROUNDS, Report, Row, Samples};

const HOSTS: Hosts = Hosts {
    generators: 1,
    rate: "500mbit",
};
/// On the trainer's host, as `shaped-hosts` numbers them.
const STORE: &str = "10.77.0.1:7000";
const TENSOR_BYTES: usize = 4 << 20;
/// Where each tensor has the version.
const STAMPS: [usize; 2] = [0, TENSOR_BYTES - 8];

fn model() -> Model {
    Model::new([TENSOR_BYTES; 32])
}

pub async fn run(report: &Report) -> Result<(), BoxError> {
    let builder = Proc::builder().plugin(Rdma::default());

    match Hosts::own() {
        None => HOSTS.run(&report.arguments_for("swap")),
        Some(0) => train(builder.serve_at(STORE).start().await?).await,
        Some(_) => serve(builder.client_of(STORE).start().await?, report).await,
    }
}

async fn train(proc: Proc) -> Result<(), BoxError> {
    let store = Store::serve(&proc, None).await?;
    let tensors = model().at(&Rdma::of(&proc)?, 0);
    let stamp = |version: u64| {
        let regions = tensors.values().map(|tensor| tensor.region());
        let mut places = regions.flat_map(|region| STAMPS.map(|at| (region, at)));
        places.try_for_each(|(region, at)| region.write_at(at, &version.to_le_bytes()))
    };

    stamp(0)?;
    let feed = store.feed("policy").await?;
    let publisher = Publisher::builder(&feed).start(&proc, &tensors).await?;

    while !store.exists("done").await? {
        tokio::time::sleep(Duration::from_secs(1)).await;
        stamp(publisher.version() + 1)?;
        publisher.publish().await?;
    }
    proc.stop().await;
    Ok(())
}

/// What a service computes with.
#[derive(Clone)]
enum Weights {
    Held(Subscriber, StateDict),
    Shared(Follower),
}

impl Weights {
    /// Whether all that one request sees is of one version.
    async fn are_whole(&self) -> Result<bool, Error> {
        let mut stamps = Vec::new();

        let version = match self {
            Self::Held(subscriber, tensors) => {
                let hold = subscriber.hold().await?;
                for tensor in tensors.values() {
                    for at in STAMPS {
                        stamps.push(tensor.region().slice(at..at + 8)?.to_vec()?);
                    }
                }
                hold.version()
            }
            Self::Shared(follower) => {
                let model = follower.latest().await?;
                for name in model.names() {
                    let bytes = model.bytes(name)?;
                    stamps.extend(STAMPS.map(|at| bytes[at..at + 8].to_vec()));
                }
                Some(model.version())
            }
        };

        let expected = version.map(|version| version.to_le_bytes().to_vec());
        Ok(stamps.into_iter().all(|stamp| Some(stamp) == expected))
    }
}

async fn answer(weights: web::Data<Weights>) -> HttpResponse {
    match weights.are_whole().await {
        Ok(true) => HttpResponse::Ok().finish(),
        Ok(false) => HttpResponse::Conflict().finish(),
        Err(_) => HttpResponse::ServiceUnavailable().finish(),
    }
}

#[derive(Default)]
struct Requests {
    answered: usize,
    dropped: usize,
    torn: usize,
    /// The longest of each round.
    waits: Samples,
}

impl Requests {
    /// Sends requests until `is_done`.
    fn send(mut self, address: SocketAddr, is_done: &AtomicBool) -> Self {
        let request = || -> std::io::Result<String> {
            let mut socket = TcpStream::connect(address)?;
            socket.write_all(b"GET / HTTP/1.0\r\n\r\n")?;

            let mut response = String::new();
            socket.read_to_string(&mut response)?;
            Ok(response)
        };

        let mut longest = Duration::ZERO;
        while !is_done.load(Relaxed) {
            let start = Instant::now();
            match request()
                .as_deref()
                .map(|response| response.split(' ').nth(1))
            {
                Ok(Some("200")) => self.answered += 1,
                Ok(Some("409")) => self.torn += 1,
                _ => self.dropped += 1,
            }
            longest = longest.max(start.elapsed());
            std::thread::sleep(Duration::from_millis(1));
        }

        self.waits.push(longest);
        self
    }
}

/// Serves from `weights` during some rounds of `swap`, which gives the time of its transfer.
async fn measure(
    weights: Weights,
    swap: impl AsyncFn() -> Result<Duration, Error>,
) -> Result<(Requests, Samples), BoxError> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    let weights = web::Data::new(weights);
    let app = move || {
        App::new()
            .app_data(weights.clone())
            .route("/", web::get().to(answer))
    };

    let server = HttpServer::new(app).workers(1).listen(listener)?.run();
    let handle = server.handle();
    actix::spawn(server);

    let mut requests = Requests::default();
    let mut transfers = Samples::default();
    for _ in 0..ROUNDS {
        let is_done = Arc::new(AtomicBool::new(false));
        let watched = is_done.clone();
        let client = tokio::task::spawn_blocking(move || requests.send(address, &watched));

        let transfer = swap().await;
        is_done.store(true, Relaxed);
        requests = client.await?;
        transfers.push(transfer?);
    }

    handle.stop(true).await;
    Ok((requests, transfers))
}

async fn serve(proc: Proc, report: &Report) -> Result<(), BoxError> {
    let store = Store::of(&proc)?;
    let builder = Subscriber::builder(&store.feed("policy").await?);

    let tensors = model().at(&Rdma::of(&proc)?, 1);
    let subscriber = builder.clone().start(&proc, &tensors).await?;
    subscriber.pull().await?;

    let held = Weights::Held(subscriber.clone(), tensors);
    let pull = async || Ok(subscriber.pull().next().await?.duration());
    let fetch_and_apply = async || {
        let fetched = subscriber.fetch().next().await?;
        subscriber.apply().await?;
        Ok(fetched.duration())
    };
    let pulled = measure(held.clone(), pull).await?;
    let applied = measure(held, fetch_and_apply).await?;
    drop(subscriber);

    let follower = builder.follow(&proc).await?;
    follower.latest().await?;
    let follow = async || {
        let next = follower.after(&follower.latest().await?).await?;
        Ok(next.pulled().duration())
    };
    let followed = measure(Weights::Shared(follower.clone()), follow).await?;

    let pull_time = pulled.1.median();
    let cases = [
        ("swap_pull", pulled),
        ("swap_apply", applied),
        ("swap_follow", followed),
    ];
    for (case, (requests, transfers)) in cases {
        let row = Row::new(case, Transport::Tcp, model().bytes())
            .timed(&transfers)
            .with("link", HOSTS.rate)
            .with("pause_seconds", requests.waits.median())
            .with("pause_ratio", requests.waits.median() / pull_time)
            .with("answered", requests.answered)
            .with("dropped", requests.dropped)
            .with("torn", requests.torn);
        report.print(row);
    }

    store.put("done", Vec::new()).await?;
    proc.stop().await;
    Ok(())
}
