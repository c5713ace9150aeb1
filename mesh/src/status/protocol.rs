//! One question and one answer on a stream, each as a length and a value.

use std::{io, time::Duration};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::types::ProcStatus;
use crate::{MAX_MESSAGE_SIZE, codec, net::Stream};

pub(super) const SERVICE: &str = "status-1";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Question {
    /// Every rank knows all the others, and a few lists are enough.
    pub wants_ranks: bool,
    pub wants_all_stacks: bool,
    /// How long the asker waits.
    pub timeout: Duration,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Answer {
    pub own: ProcStatus,
    /// These two are as the answering proc sees them. It calls one `Up` if it knows no better.
    /// A child that it had another host start has no process id.
    pub children: Vec<ProcStatus>,
    pub ranks: Vec<ProcStatus>,
}

pub(super) async fn send(stream: &mut Stream, value: &impl Serialize) -> io::Result<()> {
    let body = codec::encode(value).map_err(io::Error::other)?;
    let length = (body.len() as u32).to_le_bytes();

    stream.write_all(&[&length[..], &body].concat()).await?;
    stream.flush().await
}

pub(super) async fn receive<T: DeserializeOwned>(stream: &mut Stream) -> io::Result<T> {
    let length = stream.read_u32_le().await?.min(MAX_MESSAGE_SIZE as u32);

    let mut body = Vec::new();
    stream.take(length.into()).read_to_end(&mut body).await?;
    codec::decode(&body).map_err(io::Error::other)
}
