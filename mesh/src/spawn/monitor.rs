//! Looks after one child, from its start to its end, as a task on the owner's I/O thread.
//!
//! A child that has started is in its owner's table until all of it is gone: its process, what that
//! started, and its output. A child that won't stop is killed, so this task always ends.

use std::{
    ffi::OsString,
    io,
    os::unix::process::ExitStatusExt,
    process::{ExitStatus, Stdio},
    sync::Arc,
    time::Duration,
};

use tokio::{
    process,
    sync::{oneshot, watch},
    task::JoinHandle,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    child::OWNER_VARIABLE,
    lifeline::{OwnerEnd, Started},
    output::{Sink, forward},
    signals,
};
use crate::{
    BoxError, Cause, Point, ProcId,
    boot::{Command, Config, Rerun},
    node::{Child, Node},
};

/// A process that a child started, and that can't be ended, may hold its pipes open for ever.
const OUTPUT_WAIT: Duration = Duration::from_secs(3);
/// Time for a link to take a dead child's last frames, before the verdict ends it.
const LAST_FRAMES_WAIT: Duration = Duration::from_millis(100);
/// Time for a child that has closed its lifeline unasked to exit by itself, so that its status can
/// be told.
const EXIT_WAIT: Duration = Duration::from_secs(5);
/// Time for a program to exit once its proc has stopped.
const CLEAN_UP: Duration = Duration::from_secs(10);

const NO_TEST: &str = "a child reruns the test whose thread started the proc, \
                       and that thread was no test's; start the proc on the test's own thread, \
                       or call .enter() on its builder there";

pub(super) struct Monitor {
    /// The owner.
    pub node: Arc<Node>,
    /// The child's settings, and its place in the new mesh.
    pub config: Config,
    pub point: Point,
    /// Cancelling it makes the child stop.
    pub stop: CancellationToken,
    /// Cancelled once the actor that the child belongs to has ended.
    pub actor_ended: CancellationToken,
}

struct Process {
    child: process::Child,
    lifeline: OwnerEnd,
    /// Passes its output on, and gives the last line of its errors.
    output: JoinHandle<String>,
}

impl Monitor {
    /// Starts the child, tells `report` how that went, and stays until the child is gone.
    pub async fn run(
        self,
        environment: Vec<(OsString, OsString)>,
        report: oneshot::Sender<Started>,
    ) {
        let (id, mut process) = match self.start(environment).await {
            Ok(started) => started,
            Err(reason) => {
                let _ = report.send(Err(reason));
                return;
            }
        };

        let (exited, exit) = watch::channel(None);
        let stop = self.stop.clone();
        self.node.children.insert(id, Child { stop, exit });
        let _ = report.send(Ok(id));

        let cause = self.await_end(id, &mut process).await;
        let _ = exited.send(Some(cause.clone()));

        if let Some(link) = self.node.any_link_with(id) {
            let _ = timeout(LAST_FRAMES_WAIT, link.ended()).await;
        }
        self.node.mark_dead(id, cause);

        process.clean_up().await;
        self.node.children.remove(&id);
    }

    /// Gives the running child, or else why it didn't start. By then nothing is left of it.
    async fn start(
        &self,
        environment: Vec<(OsString, OsString)>,
    ) -> Result<(ProcId, Process), String> {
        let mut process = {
            // Let heartbeats through between one spawn and the next.
            let _one_at_a_time = self.node.spawning.lock().await;
            tokio::task::yield_now().await;
            self.spawn(environment).map_err(|error| error.to_string())?
        };

        match self.await_start(&mut process.lifeline).await {
            Some(Ok(id)) => Ok((id, process)),
            Some(Err(reason)) => {
                process.end(Duration::ZERO).await;
                process.clean_up().await;
                Err(reason)
            }
            None => Err(self.explain_early_end(process).await),
        }
    }

    fn spawn(&self, environment: Vec<(OsString, OsString)>) -> Result<Process, BoxError> {
        let Command {
            program,
            args,
            rerun,
        } = &self.config.command;
        if *rerun == Rerun::UnknownTest {
            return Err(NO_TEST.into());
        }

        let (lifeline, input) = OwnerEnd::new(&self.config)?;
        let mut child = process::Command::new(program)
            .args(args)
            .envs(environment)
            .env(OWNER_VARIABLE, std::process::id().to_string())
            .stdin(input)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            // In a group of its own, it doesn't get the terminal's Ctrl-C: its owner decides how it
            // ends.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()
            .map_err(|error| format!("can't run {program:?}: {error}"))?;

        let stdout = child.stdout.take();
        let stderr = child.stderr.take();
        let tag = self.point.to_string();
        let in_test = args.iter().any(|arg| arg == "--nocapture");
        let output = tokio::spawn(async move {
            let (_, last_error) = tokio::join!(
                forward(stdout, &tag, Sink::Stdout, in_test),
                forward(stderr, &tag, Sink::Stderr, in_test)
            );
            last_error
        });

        Ok(Process {
            child,
            lifeline,
            output,
        })
    }

    /// `None` if the child closed its lifeline with no answer.
    async fn await_start(&self, lifeline: &mut OwnerEnd) -> Option<Started> {
        let limit = self.config.start_timeout;

        let reason = tokio::select! {
            biased;
            () = self.node.stopping.cancelled() => Cause::LocalStop.to_string(),
            () = self.stop.cancelled() => "it was no longer wanted".to_owned(),
            answer = lifeline.started() => return answer.ok(),
            () = sleep(limit) => format!(
                "it didn't reach ProcBuilder::start within {limit:?}; call that first in main"
            ),
        };
        Some(Err(reason))
    }

    async fn explain_early_end(&self, mut process: Process) -> String {
        let cause = process.end(EXIT_WAIT).await;
        let last_line = process.clean_up().await;

        // A test binary that finds no test of the given name exits well.
        if self.config.command.rerun == Rerun::Test && cause == Cause::Exited(0) {
            return NO_TEST.to_owned();
        }
        format!(
            "{cause} before it reached ProcBuilder::start; its last error output: {last_line:?}"
        )
    }

    /// Waits until the child has ended, and stops it if there is a reason to.
    async fn await_end(&self, id: ProcId, process: &mut Process) -> Cause {
        let signalled_alone = async {
            process.lifeline.signalled().await;
            while signals::was_for_all().await {
                process.lifeline.signalled().await;
            }
        };
        let orphaned = async {
            self.actor_ended.cancelled().await;
            self.node.flush_to(id).await;
        };

        tokio::select! {
            status = process.child.wait() => return cause_of(status),
            () = self.stop.cancelled() => {}
            () = signalled_alone => {}
            () = orphaned => {}
        }

        process.lifeline.request_stop();
        let patience = 2 * self.config.stop_timeout + CLEAN_UP;
        match process.end(patience).await {
            Cause::Exited(0) => Cause::ShutDown,
            cause => cause,
        }
    }
}

impl Process {
    /// Waits for it to end, and kills it if it takes longer than `patience`.
    async fn end(&mut self, patience: Duration) -> Cause {
        if timeout(patience, self.child.wait()).await.is_err() {
            let _ = self.child.start_kill();
        }
        cause_of(self.child.wait().await)
    }

    /// Waits for what it started to end too, and for its last output. Gives the last line of its
    /// errors.
    async fn clean_up(self) -> String {
        drop(self.child);
        self.lifeline.reap_warden().await;

        match timeout(OUTPUT_WAIT, self.output).await {
            Ok(Ok(last_line)) => last_line,
            _ => String::new(),
        }
    }
}

fn cause_of(status: io::Result<ExitStatus>) -> Cause {
    match status {
        Ok(status) => match status.signal() {
            Some(signal) => Cause::Killed(signal),
            None => Cause::Exited(status.code().unwrap_or(-1)),
        },
        Err(error) => Cause::Unreachable(format!(
            "its process ended, and its status is lost ({error})"
        )),
    }
}
