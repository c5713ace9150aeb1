//! The owner's side of spawning.

use std::{
    ffi::OsString,
    io,
    net::{Shutdown, SocketAddr},
    os::{fd::OwnedFd, unix::process::ExitStatusExt},
    process::{ExitStatus, Stdio},
    sync::Arc,
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, try_join_all},
};
use socket2::{Domain, Socket, Type};
use tokio::{
    io::AsyncReadExt,
    process::{self, Command},
    sync::{oneshot, watch},
    time::{sleep, timeout},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    child::{GREETING, OWNER_VARIABLE, Started},
    output::{Sink, forward},
};
use crate::{
    BoxError, Cause, Error, Point, Proc, ProcId, ProcMesh, Shape, ShapeError, ValueMesh,
    boot::Config,
    codec,
    net::Stream,
    node::{Child, Node},
    plugin::ProcExt,
};

/// A child's own children may hold its pipes open for ever.
const OUTPUT_WAIT: Duration = Duration::from_secs(3);
/// Time for a link to take a dead child's last frames, before the verdict ends it.
const LAST_FRAMES_WAIT: Duration = Duration::from_millis(100);

impl Proc {
    /// Starts a proc in a new process for each point of a shape, such as `[("hosts", 1), ("gpus", 4)]`.
    ///
    /// They run on this host, have this proc's plugins and settings, and never outlive it.
    pub fn spawn<S: Into<String>>(
        &self,
        dimensions: impl IntoIterator<Item = (S, usize)>,
    ) -> SpawnProcs {
        SpawnProcs {
            owner: self.borrowed(),
            shape: Shape::new(dimensions),
            environment: Vec::new(),
        }
    }
}

/// Procs about to be spawned. Await it for their [`ProcMesh`].
///
/// # Cancel safety
///
/// If one fails, or the future is dropped, all are ended.
#[must_use = "nothing starts until this is awaited"]
pub struct SpawnProcs {
    owner: Proc,
    shape: Result<Shape, ShapeError>,
    environment: Vec<(OsString, OsString)>,
}

impl SpawnProcs {
    /// Sets an environment variable in the children.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.environment.push((name.into(), value.into()));
        self
    }

    /// Spawns only the proc of one rank, to take a dead one's place. See [`ProcMesh::replace`].
    pub async fn at_rank(self, rank: usize) -> Result<ProcId, Error> {
        let (id, dismiss) = self.start(self.shape.clone()?.point(rank)?).await?;
        dismiss.disarm();
        Ok(id)
    }

    async fn start(&self, point: Point) -> Result<(ProcId, DropGuard), Error> {
        self.owner.check_running()?;
        let ours = self
            .owner
            .extension::<Config>()
            .ok_or(Error::NotRunning(Cause::LocalStop))?;
        let config = Config {
            bind: SocketAddr::new(ours.bind.ip(), 0),
            announce: SocketAddr::new(ours.announce.ip(), 0),
            device: point.get("gpus").map(|index| index as u32).or(ours.device),
            ..Config::clone(&ours)
        };
        let (rank, dismiss, (report, started)) =
            (point.rank(), CancellationToken::new(), oneshot::channel());
        let guard = dismiss.clone().drop_guard();
        let keeper = Keeper {
            node: self.owner.node.clone(),
            config,
            point,
            dismiss,
        };
        // The kernel ties a child to the thread that spawned it, so that must be one that lasts.
        self.owner
            .node
            .io
            .spawn(keeper.run(self.environment.clone(), report));
        let started = started
            .await
            .unwrap_or_else(|_| Err(Cause::LocalStop.to_string()));
        started
            .map(|id| (id, guard))
            .map_err(|reason| Error::Spawn { rank, reason })
    }
}

impl IntoFuture for SpawnProcs {
    type Output = Result<ProcMesh, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        async move {
            let shape = self.shape.clone()?;
            let started = try_join_all(shape.points().map(|point| self.start(point))).await?;
            let ids = started
                .into_iter()
                .map(|(id, dismiss)| (id, dismiss.disarm()).0)
                .collect();
            Ok(ProcMesh::new(&self.owner, ValueMesh::new(shape, ids)?))
        }
        .boxed()
    }
}

/// Looks after one child, from its start to its end.
struct Keeper {
    node: Arc<Node>,
    config: Config,
    point: Point,
    dismiss: CancellationToken,
}

impl Keeper {
    async fn run(self, environment: Vec<(OsString, OsString)>, report: oneshot::Sender<Started>) {
        // Let heartbeats through between one spawn and the next.
        let spawned = {
            let _turn = self.node.spawning.lock().await;
            tokio::task::yield_now().await;
            self.spawn(environment)
        };
        let (mut process, mut lifeline) = match spawned {
            Ok(spawned) => spawned,
            Err(error) => {
                return drop(report.send(Err(format!(
                    "can't run {:?}: {error}",
                    self.config.command.first()
                ))));
            }
        };
        let (stdout, stderr, tag) = (
            process.stdout.take(),
            process.stderr.take(),
            self.point.to_string(),
        );
        let in_test = self.config.command.iter().any(|arg| arg == "--nocapture");
        let output = tokio::spawn(async move {
            tokio::join!(
                forward(stdout, &tag, Sink::Stdout, in_test),
                forward(stderr, &tag, Sink::Stderr, in_test)
            )
            .1
        });
        let limit = self.config.start_timeout;
        let started = tokio::select! {
            answer = read_answer(&mut lifeline) => answer.ok(),
            () = sleep(limit) => Some(Err(format!("it didn't reach ProcBuilder::start within {limit:?}; call that first in main"))),
            () = self.dismiss.cancelled() => Some(Err("it was no longer wanted".to_owned())),
            () = self.node.stopping.cancelled() => Some(Err(Cause::LocalStop.to_string())),
        };
        let Some(Ok(id)) = started
            .clone()
            .filter(|_| !self.node.stopping.is_cancelled())
        else {
            let cause = end(
                &mut process,
                if started.is_none() {
                    Duration::from_secs(5)
                } else {
                    Duration::ZERO
                },
            )
            .await;
            let last_line = timeout(OUTPUT_WAIT, output)
                .await
                .ok()
                .and_then(Result::ok)
                .unwrap_or_default();
            let early_end = || {
                format!(
                    "{cause} before it reached ProcBuilder::start; its last error output: {last_line:?}"
                )
            };
            return drop(report.send(Err(started.and_then(Result::err).unwrap_or_else(early_end))));
        };

        let (exited, exit) = watch::channel(None);
        self.node.children.lock().insert(
            id,
            Child {
                dismiss: self.dismiss.clone(),
                exit,
            },
        );
        let _ = report.send(Ok(id));
        let cause = tokio::select! {
            status = process.wait() => cause_of(status),
            () = self.dismiss.cancelled() => {
                let _ = lifeline.socket().shutdown(Shutdown::Write);
                let cause = end(&mut process, 2 * self.config.stop_timeout + Duration::from_secs(2)).await;
                if cause == Cause::Exited(0) { Cause::ShutDown } else { cause }
            }
        };
        drop((process, lifeline));
        let _ = exited.send(Some(cause.clone()));
        if let Some(link) = self.node.links().into_iter().find(|link| link.peer == id) {
            let _ = timeout(LAST_FRAMES_WAIT, link.ended()).await;
        }
        self.node.bury(id, cause);
        let _ = timeout(OUTPUT_WAIT, output).await;
        self.node.children.lock().remove(&id);
    }

    fn spawn(
        &self,
        environment: Vec<(OsString, OsString)>,
    ) -> Result<(process::Child, Stream), BoxError> {
        let (program, args) = self
            .config
            .command
            .split_first()
            .ok_or("there is no command")?;
        let (ours, theirs) = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
        // Written before the child exists, so that it can tell its lifeline from other input without waiting.
        let config = codec::encode(&self.config)?;
        let message = [&GREETING[..], &(config.len() as u32).to_le_bytes(), &config].concat();
        let lifeline = Stream::new(ours)?;
        if lifeline.try_write(&[io::IoSlice::new(&message)])? < message.len() {
            return Err("its arguments are too long; use ProcBuilder::command to give children shorter ones".into());
        }
        let mut command = Command::new(program);
        command
            .args(args)
            .envs(environment)
            .env(OWNER_VARIABLE, std::process::id().to_string());
        command
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        // In a group of its own, it doesn't get the terminal's Ctrl-C: its owner decides how it ends.
        Ok((
            command.process_group(0).kill_on_drop(true).spawn()?,
            lifeline,
        ))
    }
}

async fn read_answer(lifeline: &mut Stream) -> io::Result<Started> {
    let mut bytes = vec![0; lifeline.read_u32_le().await?.min(1 << 20) as usize];
    lifeline.read_exact(&mut bytes).await?;
    codec::decode(&bytes).map_err(io::Error::other)
}

/// Waits for the process to end, and kills it if it takes longer than `patience`.
async fn end(process: &mut process::Child, patience: Duration) -> Cause {
    if timeout(patience, process.wait()).await.is_err() {
        let _ = process.start_kill();
    }
    cause_of(process.wait().await)
}

fn cause_of(status: io::Result<ExitStatus>) -> Cause {
    match status {
        Ok(status) => status
            .signal()
            .map_or_else(|| Cause::Exited(status.code().unwrap_or(-1)), Cause::Killed),
        Err(error) => Cause::Unreachable(format!(
            "its process ended, and its status is lost ({error})"
        )),
    }
}
