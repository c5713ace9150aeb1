//! The socket between a child and its owner, which is the child's standard input. For an owner on
//! another host, the child's parent holds it.
//!
//! 1. The owner sends a greeting and the settings.
//! 2. The child's warden answers with its process id.
//! 3. The child answers with how its start went.
//! 4. From then on, the child sends a byte for each signal that it leaves to its owner.
//! 5. The owner closes its half of the socket, and the child stops.

use std::{
    fs::File,
    io::{self, Read, Write},
    net::Shutdown,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    time::Duration,
};

use actix_mesh_runtime::CloseOnFork;
use rustix::{
    net::RecvFlags,
    process::{Pid, WaitOptions, waitpid},
};
use socket2::{Domain, Socket, Type};
use tokio::{io::AsyncReadExt, time::timeout};

use crate::{BoxError, ProcId, boot::Config, codec, net::Stream};

/// Tells a lifeline from any other input.
const GREETING: &[u8; 8] = b"lifeline";
/// Well over the two seconds that a warden tries for.
const WARDEN_WAIT: Duration = Duration::from_secs(10);
/// The most that is read of a child's answer.
const MAX_ANSWER: u32 = 1 << 20;

/// The child's id, or why it has no proc.
pub(super) type Started = Result<ProcId, String>;

/// Serializes a value, with its length in front.
fn with_length(value: &impl serde::Serialize) -> Result<Vec<u8>, BoxError> {
    let bytes = codec::encode(value)?;
    let length = (bytes.len() as u32).to_le_bytes();
    Ok([&length[..], &bytes].concat())
}

pub(super) struct OwnerEnd {
    stream: Stream,
    /// Known once the warden has answered.
    warden: Option<Pid>,
}

impl OwnerEnd {
    /// Gives the other end too.
    pub fn new(config: &Config) -> Result<(Self, OwnedFd), BoxError> {
        let (ours, theirs) = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
        let stream = Stream::new(ours)?;

        // Written before the child exists, so that it can tell its lifeline from other input
        // without waiting.
        let message = [&GREETING[..], &with_length(config)?].concat();
        if stream.try_write(&[io::IoSlice::new(&message)])? < message.len() {
            let reason = "its arguments are too long; \
                          use ProcBuilder::command to give children shorter ones";
            return Err(reason.into());
        }

        let warden = None;
        Ok((Self { stream, warden }, theirs.into()))
    }

    async fn warden(&mut self) -> io::Result<Pid> {
        if self.warden.is_none() {
            let id = self.stream.read_i32_le().await?;
            self.warden = Pid::from_raw(id.max(0));
        }
        self.warden.ok_or(io::ErrorKind::InvalidData.into())
    }

    /// Waits for the child to say how its start went.
    pub async fn started(&mut self) -> io::Result<Started> {
        self.warden().await?;

        let length = self.stream.read_u32_le().await?;
        let mut bytes = vec![0; length.min(MAX_ANSWER) as usize];
        self.stream.read_exact(&mut bytes).await?;
        codec::decode(&bytes).map_err(io::Error::other)
    }

    /// Waits until the child has been signalled.
    pub async fn signalled(&mut self) {
        if self.stream.read_u8().await.is_err() {
            std::future::pending().await
        }
    }

    pub fn request_stop(&self) {
        let _ = self.stream.socket().shutdown(Shutdown::Write);
    }

    /// Once the child has ended: waits until its warden has ended what it started.
    pub async fn reap_warden(mut self) {
        let Ok(Ok(warden)) = timeout(WARDEN_WAIT, self.warden()).await else {
            return;
        };
        drop(self);

        let reap =
            move || rustix::io::retry_on_intr(|| waitpid(Some(warden), WaitOptions::empty()));
        let _ = timeout(WARDEN_WAIT, tokio::task::spawn_blocking(reap)).await;
    }
}

pub(super) struct ChildEnd(CloseOnFork<UnixStream>);

impl ChildEnd {
    /// Takes the lifeline off standard input, which becomes `/dev/null`.
    pub fn take() -> Result<(Self, Config), BoxError> {
        // It only peeks, since input that is no lifeline must stay as it is.
        let mut header = [0; GREETING.len() + 4];
        rustix::net::recv(
            io::stdin(),
            &mut header,
            RecvFlags::PEEK | RecvFlags::DONTWAIT,
        )?;

        let (greeting, length) = header.split_at(GREETING.len());
        if greeting != GREETING {
            return Err("its standard input is not from its owner".into());
        }

        let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;

        let length = u32::from_le_bytes(length.try_into()?) as usize;
        let mut bytes = vec![0; header.len() + length];
        socket.read_exact(&mut bytes)?;

        let config = codec::decode(&bytes[header.len()..])?;
        Ok((Self(CloseOnFork::new(socket)), config))
    }

    pub fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    pub fn tell_started(&self, started: &Started) -> Result<(), BoxError> {
        let answer = with_length(started)?;
        (&*self.0).write_all(&answer)?;
        Ok(())
    }

    pub fn tell_signalled(&self) {
        let _ = (&*self.0).write_all(&[0]);
    }

    /// Ends when the owner wants the child to stop.
    pub fn stop_requested(&self) -> io::Result<impl Future<Output = ()> + use<>> {
        let mut stream = Stream::new(self.0.try_clone()?.into())?;

        // The owner sends nothing more, so a read ends only when it closes the socket.
        Ok(async move {
            let _ = stream.read_u8().await;
        })
    }
}
