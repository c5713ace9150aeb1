//! Weights flow from a trainer to generators in other processes.
//!
//! Each step, the trainer changes its weights in place and commits them. Each generator pulls them
//! into memory that it already has, and its checksum of every tensor is held against the trainer's.
//! Under torchrun, mpirun or srun, rank 0 is the trainer and the other ranks are the generators.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::IsTerminal,
    num::NonZero,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Instant,
};

use actix::prelude::*;
use actix_mesh::{BoxError, Place, Proc, ProcMesh, Spawnable, remote};
use actix_rdma::{Rdma, RdmaClient};
use actix_tensor_store::{
    Checkpoint, Dtype, Error, Feed, Progress, Publisher, Pulled, StateDict, Subscriber, Tensor,
};
use clap::Parser;
use serde::{Deserialize, Serialize};

/// Syncs a trainer's weights to generators in other processes, and checks every tensor.
#[derive(Parser)]
struct Args {
    /// A safetensors file, or a folder with one or with a sharded index [default: about 256 MB,
    /// generated]
    #[arg(long, value_name = "FILE")]
    weights: Option<PathBuf>,
    /// Generator processes to start. Under a launcher, every rank but 0 is one instead.
    #[arg(long, value_name = "N", default_value = "2")]
    generators: NonZero<usize>,
    /// Training steps
    #[arg(long, value_name = "N", default_value = "5")]
    steps: NonZero<usize>,
    /// Let generators read the trainer's own memory, in place of snapshots
    #[arg(long)]
    direct: bool,
    /// End with one line of JSON
    #[arg(long)]
    json: bool,
}

/// Asks for the checksum of every tensor.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<BTreeMap<String, u32>, Error>")]
struct Checksums;

fn checksums(weights: &StateDict) -> Result<BTreeMap<String, u32>, Error> {
    let checksum = |tensor: &Tensor| {
        let mut sum = crc32fast::Hasher::new();
        tensor
            .read(|bytes| sum.update(bytes))
            .map(|()| sum.finalize())
    };
    weights
        .iter()
        .map(|(name, tensor)| Ok((name.clone(), checksum(tensor)?)))
        .collect()
}

struct Trainer {
    weights: StateDict,
    publisher: Publisher,
}

impl Actor for Trainer {
    type Context = Context<Self>;
}

/// Takes a step, and gives the new version.
#[derive(Message)]
#[rtype(result = "Result<u64, Error>")]
struct Train;

impl Handler<Train> for Trainer {
    type Result = ResponseFuture<Result<u64, Error>>;

    fn handle(&mut self, _: Train, _: &mut Context<Self>) -> Self::Result {
        let (update, weights) = (self.publisher.update(), self.weights.clone());
        Box::pin(async move {
            let update = update?;
            // In place of an optimizer: nudge the lowest byte of every element.
            for tensor in weights.values() {
                let width = tensor.dtype().bitsize().div_ceil(8);
                tensor.modify(|bytes| {
                    bytes
                        .iter_mut()
                        .step_by(width)
                        .for_each(|low| *low = low.wrapping_add(1))
                })?;
            }
            update.commit().await
        })
    }
}

impl Handler<Checksums> for Trainer {
    type Result = Result<BTreeMap<String, u32>, Error>;

    fn handle(&mut self, _: Checksums, _: &mut Context<Self>) -> Self::Result {
        checksums(&self.weights)
    }
}

struct Generator {
    weights: StateDict,
    subscriber: Subscriber,
}

impl Actor for Generator {
    type Context = Context<Self>;
}

impl Spawnable for Generator {
    /// Where weights come from, and the name, dtype and shape of each.
    type Args = (Feed, Vec<(String, Dtype, Vec<usize>)>);

    async fn build((feed, model): Self::Args, place: Place) -> Result<Self, BoxError> {
        let (rdma, mut weights) = (Rdma::of(place.proc())?, StateDict::new());
        for (name, dtype, shape) in model {
            weights.insert(name, Tensor::alloc(&rdma, dtype, &shape)?);
        }
        let subscriber = Subscriber::builder(&feed)
            .start(place.proc(), &weights)
            .await?;
        Ok(Self {
            weights,
            subscriber,
        })
    }
}

/// Pulls this version.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Pulled, Error>")]
struct Pull(u64);

impl Handler<Pull> for Generator {
    type Result = ResponseFuture<Result<Pulled, Error>>;

    fn handle(&mut self, Pull(version): Pull, _: &mut Context<Self>) -> Self::Result {
        self.subscriber.pull().version(version).into_future()
    }
}

impl Handler<Checksums> for Generator {
    type Result = Result<BTreeMap<String, u32>, Error>;

    fn handle(&mut self, _: Checksums, _: &mut Context<Self>) -> Self::Result {
        checksums(&self.weights)
    }
}

remote!(Generator: Pull, Checksums);

fn generated_weights(rdma: &RdmaClient) -> Result<StateDict, Error> {
    let layer = |index| {
        let tensor = Tensor::alloc(rdma, Dtype::BF16, &[2000, 1000])?;
        tensor.modify(|bytes| fastrand::Rng::new().fill(bytes))?;
        Ok((format!("layers.{index}.weight"), tensor))
    };
    (0..64).map(layer).collect()
}

#[derive(Serialize)]
struct Summary {
    tensors: usize,
    bytes: usize,
    generators: usize,
    steps: usize,
    transport: String,
    median_ms: f64,
    verified: bool,
}

/// Shows how far it has come on a terminal.
async fn load(rdma: &RdmaClient, path: &Path) -> Result<Checkpoint, BoxError> {
    let progress = Progress::new();
    let loading = tokio::task::spawn_blocking({
        let (rdma, path, progress) = (rdma.clone(), path.to_owned(), progress.clone());
        move || Checkpoint::load_with_progress(&rdma, path, &progress)
    });

    let show = |done, total| {
        if std::io::stderr().is_terminal() {
            let end = if done == total { '\n' } else { '\r' };
            eprint!(
                "loaded {} of {} MB{end}",
                done / 1_000_000,
                total / 1_000_000
            );
        }
    };
    Ok(progress.during(loading, show).await??)
}

async fn run(args: &Args, proc: &Proc, workers: &ProcMesh) -> Result<Summary, BoxError> {
    let rdma = Rdma::of(proc)?;
    let (weights, origin) = match &args.weights {
        Some(path) => (load(&rdma, path).await?.tensors, format!("from {path:?}")),
        None => (
            generated_weights(&rdma)?,
            "of generated weights (--weights takes real ones)".to_owned(),
        ),
    };
    let (tensors, bytes, count) = (
        weights.len(),
        weights.values().map(Tensor::byte_len).sum(),
        workers.values().len(),
    );
    eprintln!(
        "{tensors} tensors, {:.1} MB {origin}; generators: {count}",
        bytes as f64 / 1e6
    );

    let feed = Feed::start(proc, "weights").await?;
    let model = weights
        .iter()
        .map(|(name, tensor)| (name.clone(), tensor.dtype(), tensor.shape().to_vec()))
        .collect();
    let mut builder = Publisher::builder(&feed);
    if args.direct {
        builder = builder.direct();
    }
    let publisher = builder.start(proc, &weights).await?;
    let trainer = Trainer { weights, publisher }.start();
    let generators = workers
        .spawn::<Generator>("generator", &(feed, model))
        .await?;

    let (mut times, mut transports, mut verified) = (Vec::new(), BTreeSet::new(), true);
    for step in 0..=args.steps.get() {
        let version = if step == 0 {
            0
        } else {
            trainer.send(Train).await??
        };
        let start = Instant::now();
        let pulls = generators
            .call(&Pull(version))
            .await
            .transpose()?
            .transpose()?;
        let ms = start.elapsed().as_secs_f64() * 1e3;
        transports.extend(
            pulls
                .values()
                .iter()
                .flat_map(Pulled::transports)
                .map(|transport| transport.name()),
        );

        let theirs = generators.call(&Checksums);
        let (ours, theirs) = (
            trainer.send(Checksums).await??,
            theirs.await.transpose()?.transpose()?,
        );
        let matches = theirs.values().iter().all(|theirs| *theirs == ours);
        verified &= matches;
        // The first pull also connects, plans and touches new pages, so the median leaves it out.
        times.extend((step > 0).then_some(ms));
        eprintln!(
            "{:<12} {ms:8.1} ms {:6.2} GB/s over {}, checksums {}",
            if step == 0 {
                "first pull".to_owned()
            } else {
                format!("step {step}/{}", args.steps)
            },
            (bytes * count) as f64 / ms / 1e6,
            names(&transports),
            if matches { "match" } else { "DIFFER" },
        );
    }
    times.sort_by(f64::total_cmp);
    let median_ms = times[(times.len() - 1) / 2].midpoint(times[times.len() / 2]);
    Ok(Summary {
        tensors,
        bytes,
        generators: count,
        steps: times.len(),
        transport: names(&transports),
        median_ms,
        verified,
    })
}

fn names(transports: &BTreeSet<&str>) -> String {
    if transports.is_empty() {
        "none".to_owned()
    } else {
        Vec::from_iter(transports.iter().copied()).join("+")
    }
}

async fn lead(args: &Args) -> Result<bool, BoxError> {
    // In a generator's process, this serves and never returns.
    let builder = Proc::builder().plugin(Rdma::default()).actor::<Generator>();
    let (proc, workers) = builder.lead(args.generators.get()).await?;
    let summary = run(args, &proc, &workers).await;
    proc.stop().await;

    let summary = summary?;
    let Summary {
        tensors,
        bytes,
        generators,
        ref transport,
        median_ms,
        verified,
        ..
    } = summary;
    if args.json {
        println!("{}", serde_json::to_string(&summary)?);
    } else {
        let (verdict, rate) = (
            if verified { "verified" } else { "FAILED" },
            (bytes * generators) as f64 / median_ms / 1e6,
        );
        println!(
            "{verdict}: {tensors} tensors over {transport}, median {median_ms:.1} ms a sync, {rate:.2} GB/s in all"
        );
    }
    Ok(verified)
}

#[actix::main]
async fn main() -> ExitCode {
    match lead(&Args::parse()).await {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
