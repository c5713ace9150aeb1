//! Looks after one child, from its start to its end.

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
    Command, Rerun,
    child::OWNER_VARIABLE,
    lifeline::{OwnerEnd, Started},
    output::{Sink, forward},
    signals,
};
use crate::{
    BoxError, Cause, Point, ProcId,
    boot::Config,
    node::{Child, Node},
};

/// A process that a child started, and that can't be ended, may hold its pipes open for ever.
const OUTPUT_WAIT: Duration = Duration::from_secs(3);
/// Time for a link to take a dead child's last frames, before the verdict ends it.
const LAST_FRAMES_WAIT: Duration = Duration::from_millis(100);
/// Time for a child that has closed its lifeline unasked to exit by itself, so that its status can be told.
const EXIT_WAIT: Duration = Duration::from_secs(5);
/// Time for a program to exit once its proc has stopped.
const CLEAN_UP: Duration = Duration::from_secs(10);

const NO_TEST: &str = "a child reruns the test whose thread started the proc, and that thread was no test's; \
                       start the proc on the test's own thread, or call .enter() on its builder there";

pub(super) struct Monitor {
    pub node: Arc<Node>,
    pub config: Config,
    pub point: Point,
    pub dismiss: CancellationToken,
    pub actor_ended: CancellationToken,
}

struct Process {
    child: process::Child,
    lifeline: OwnerEnd,
    /// Passes its output on, and gives the last line of its errors.
    output: JoinHandle<String>,
}

impl Monitor {
    pub async fn run(
        self,
        environment: Vec<(OsString, OsString)>,
        report: oneshot::Sender<Started>,
    ) {
        // Let heartbeats through between one spawn and the next.
        let spawned = {
            let _turn = self.node.spawning.lock().await;
            tokio::task::yield_now().await;
            self.spawn(environment)
        };
        let mut process = match spawned {
            Ok(process) => process,
            Err(error) => return drop(report.send(Err(error.to_string()))),
        };
        let id = match self.await_start(&mut process.lifeline).await {
            Some(Ok(id)) => id,
            Some(Err(reason)) => {
                process.end(Duration::ZERO).await;
                process.clean_up().await;
                return drop(report.send(Err(reason)));
            }
            None => return drop(report.send(Err(self.explain_early_end(process).await))),
        };

        let (exited, exit) = watch::channel(None);
        let dismiss = self.dismiss.clone();
        self.node
            .children
            .lock()
            .insert(id, Child { dismiss, exit });
        let _ = report.send(Ok(id));

        let cause = self.await_end(id, &mut process).await;
        let _ = exited.send(Some(cause.clone()));
        if let Some(link) = self.node.links().into_iter().find(|link| link.peer == id) {
            let _ = timeout(LAST_FRAMES_WAIT, link.ended()).await;
        }
        self.node.mark_dead(id, cause);
        process.clean_up().await;
        self.node.children.lock().remove(&id);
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
            // In a group of its own, it doesn't get the terminal's Ctrl-C: its owner decides how it ends.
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
            () = self.dismiss.cancelled() => "it was no longer wanted".to_owned(),
            answer = lifeline.started() => return answer.ok(),
            () = sleep(limit) => {
                format!("it didn't reach ProcBuilder::start within {limit:?}; call that first in main")
            }
        };
        Some(Err(reason))
    }

    async fn explain_early_end(&self, mut process: Process) -> String {
        let cause = process.end(EXIT_WAIT).await;
        let last_line = process.clean_up().await;
        if self.config.command.rerun == Rerun::Test && cause == Cause::Exited(0) {
            return NO_TEST.to_owned();
        }
        format!(
            "{cause} before it reached ProcBuilder::start; its last error output: {last_line:?}"
        )
    }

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
            () = self.dismiss.cancelled() => {}
            () = signalled_alone => {}
            () = orphaned => {}
        }

        process.lifeline.dismiss();
        match process.end(2 * self.config.stop_timeout + CLEAN_UP).await {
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

    /// Waits for what it started to end too, and for its last output. Gives the last line of its errors.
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
        Ok(status) => status
            .signal()
            .map_or_else(|| Cause::Exited(status.code().unwrap_or(-1)), Cause::Killed),
        Err(error) => Cause::Unreachable(format!(
            "its process ended, and its status is lost ({error})"
        )),
    }
}
