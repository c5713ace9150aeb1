//! A parameter server. Clients read the parameters and write their gradients through handles; only
//! small notices travel as messages. One client shares the server's proc, and two have their own.
//!
//!     cargo run --release --example parameter_server

use actix::prelude::*;
use actix_mesh::{BoxError, Place, Proc, RemoteAddr, Spawnable, remote};
use actix_rdma::{Buffer, ErrorKind, Exposure, Handle, Rdma, RdmaClient, Region, Transport};
use serde::{Deserialize, Serialize};

const FEATURES: usize = 64;
const BYTES: usize = FEATURES * size_of::<f32>();
const SAMPLES: usize = 256;
const LEARNING_RATE: f32 = 0.5;

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|bytes| f32::from_ne_bytes(*bytes))
        .collect()
}

fn bytes(floats: impl Iterator<Item = f32>) -> Vec<u8> {
    floats.flat_map(f32::to_ne_bytes).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

struct Server {
    /// Read-only and versioned, so that no client sees half a step.
    parameters: std::rc::Rc<Exposure<Region>>,
    /// One for each client to write to.
    gradients: Vec<Exposure<Region>>,
}

impl Actor for Server {
    type Context = Context<Self>;
}

/// Gives a client the handles of the parameters and of its own gradient.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "(Handle, Handle)")]
struct Attach(usize);

impl Handler<Attach> for Server {
    type Result = MessageResult<Attach>;

    fn handle(&mut self, Attach(client): Attach, _: &mut Context<Self>) -> Self::Result {
        MessageResult((self.parameters.handle(), self.gradients[client].handle()))
    }
}

/// Says that a client has written its gradient. A write that has succeeded is there for any later
/// message to find.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<(), actix_rdma::Error>")]
struct Apply(usize);

impl Handler<Apply> for Server {
    type Result = AtomicResponse<Self, Result<(), actix_rdma::Error>>;

    fn handle(&mut self, Apply(client): Apply, _: &mut Context<Self>) -> Self::Result {
        let (parameters, gradient) = (
            self.parameters.clone(),
            self.gradients[client].region().clone(),
        );
        let step = async move {
            let (old, gradient) = (
                floats(&parameters.region().to_vec()?),
                floats(&gradient.to_vec()?),
            );
            parameters.begin_update().await;
            parameters.region().write_at(
                0,
                &bytes(
                    old.iter()
                        .zip(gradient)
                        .map(|(old, slope)| old - LEARNING_RATE * slope),
                ),
            )?;
            parameters.commit_update().map(drop)
        };
        AtomicResponse::new(Box::pin(step.into_actor(self)))
    }
}

remote!(Server: Attach, Apply);

/// Holds its own share of the data for a linear regression.
#[derive(Clone)]
struct Client {
    number: usize,
    rdma: RdmaClient,
    server: RemoteAddr<Server>,
    parameters: Handle,
    gradient: Handle,
    data: std::sync::Arc<[(Vec<f32>, f32)]>,
}

impl Client {
    async fn new(proc: Proc, server: RemoteAddr<Server>, number: usize) -> Result<Self, BoxError> {
        let vector = |random: &mut fastrand::Rng| {
            (0..FEATURES)
                .map(|_| random.f32() * 2.0 - 1.0)
                .collect::<Vec<_>>()
        };
        let (truth, mut random) = (
            vector(&mut fastrand::Rng::with_seed(0)),
            fastrand::Rng::with_seed(1 + number as u64),
        );
        let data = (0..SAMPLES)
            .map(|_| vector(&mut random))
            .map(|input| (input.clone(), dot(&input, &truth)))
            .collect();
        let (parameters, gradient) = server.send(Attach(number)).await?;
        Ok(Self {
            number,
            rdma: Rdma::of(&proc)?,
            server,
            parameters,
            gradient,
            data,
        })
    }

    async fn step(self) -> Result<(f32, Transport), BoxError> {
        let mut local = self.rdma.alloc(BYTES)?;
        let (parameters, transport) = loop {
            match self.rdma.read(&self.parameters, local).start().await {
                Ok((local, done)) => break (floats(&local), done.transport()),
                // The server is in the middle of another client's step.
                Err(failed) if *failed.error.kind() == ErrorKind::Stale => local = failed.memory,
                Err(failed) => return Err(failed.error.into()),
            }
            tokio::task::yield_now().await;
        };
        let errors: Vec<f32> = self
            .data
            .iter()
            .map(|(input, label)| dot(input, &parameters) - label)
            .collect();
        let slope = |feature| {
            self.data
                .iter()
                .zip(&errors)
                .map(|((input, _), error)| error * input[feature])
                .sum::<f32>()
        };
        let gradient = bytes((0..FEATURES).map(|feature: usize| slope(feature) / SAMPLES as f32));
        self.rdma
            .write(&self.gradient, Buffer::from(gradient))
            .await?;
        self.server.send(Apply(self.number)).await??;
        Ok((dot(&errors, &errors) / SAMPLES as f32, transport))
    }
}

impl Actor for Client {
    type Context = Context<Self>;
}

impl Spawnable for Client {
    type Args = RemoteAddr<Server>;

    async fn build(server: Self::Args, place: Place) -> Result<Self, BoxError> {
        Self::new(place.proc().clone(), server, 1 + place.point().rank()).await
    }
}

/// Takes one step, and gives the loss before it.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<(f32, Transport), String>")]
struct Step;

impl Handler<Step> for Client {
    type Result = ResponseFuture<Result<(f32, Transport), String>>;

    fn handle(&mut self, _: Step, _: &mut Context<Self>) -> Self::Result {
        let client = self.clone();
        Box::pin(async { client.step().await.map_err(|error| error.to_string()) })
    }
}

remote!(Client: Step);

/// Returns each step's loss.
async fn train() -> Result<Vec<f32>, BoxError> {
    let proc = Proc::builder()
        .plugin(Rdma::default())
        .actor::<Client>()
        .start()
        .await?;
    let rdma = Rdma::of(&proc)?;
    let mut server = Server {
        parameters: rdma.expose(Region::from(rdma.alloc(BYTES)?)).await?.into(),
        gradients: Vec::new(),
    };
    for _ in 0..3 {
        server
            .gradients
            .push(rdma.expose_writable(rdma.alloc(BYTES)?).await?);
    }
    let server = proc.export("server", server.start())?;
    let near = proc.export(
        "client",
        Client::new(proc.clone(), server.clone(), 0).await?.start(),
    )?;
    let far = proc
        .spawn([("clients", 2)])
        .await?
        .spawn::<Client>("client", &server)
        .await?;

    let mut losses = Vec::new();
    for step in 0..30 {
        let (near, far) = (near.send(Step), far.call(&Step));
        let ((loss, near_path), far) = (near.await??, far.await.transpose()?.transpose()?);
        if step % 5 == 0 {
            println!(
                "step {step:2}: loss {loss:.6}, by {near_path} and {}",
                far.values()[0].1
            );
        }
        losses.push(loss);
    }
    proc.stop().await;
    Ok(losses)
}

#[actix::main]
async fn main() -> Result<(), BoxError> {
    let losses = train().await?;
    println!(
        "the loss fell from {} to {}",
        losses[0],
        losses[losses.len() - 1]
    );
    Ok(())
}

#[actix::test]
async fn the_loss_falls() {
    let losses = train().await.unwrap();
    assert!(losses[losses.len() - 1] < losses[0] / 100.0, "{losses:?}");
}
