//! Looks after one child, from its start to its end, as a task on its parent's I/O thread.
//!
//! A child that has started is in its parent's table until all of it is gone: its process, what that
//! started, and its output. A child that won't stop is killed, so this task always ends.

use std::{
    env, io,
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
    order::Order,
    output::{Printer, Sink, forward},
    signals,
};
use crate::{
    BoxError, Cause, Error, ProcId,
    boot::{Command, Config, Rerun},
    launch::is_rank_variable,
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
    /// The parent.
    node: Arc<Node>,
    /// The child's settings.
    config: Config,
    order: Order,
    /// Cancelling it makes the child stop.
    stop: CancellationToken,
    /// Cancelling it kills the child.
    pub kill: CancellationToken,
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
    /// Fails if the proc is stopping.
    pub fn new(
        node: &Arc<Node>,
        order: Order,
        remote_owner: Option<ProcId>,
        stop: CancellationToken,
    ) -> Result<Self, Error> {
        node.check_running()?;
        let parents = node.plugins.extension::<Config>();
        let parents = parents.ok_or(Error::NotRunning(Cause::LocalStop))?;

        Ok(Self {
            node: node.clone(),
            config: order.config(&parents, remote_owner),
            order,
            stop,
            kill: CancellationToken::new(),
            actor_ended: CancellationToken::new(),
        })
    }

    /// Starts the child, tells `report` how that went, and stays until the child is gone. `exited`
    /// is the other end of [`Child::exit`].
    ///
    /// The kernel ties a child to the thread that spawned it, so this must run on one that lasts.
    pub async fn run(self, report: oneshot::Sender<Started>, exited: watch::Sender<Option<Cause>>) {
        let (id, mut process) = match self.start().await {
            Ok(started) => started,
            Err(reason) => {
                let _ = report.send(Err(reason));
                return;
            }
        };

        let child = Child {
            pid: process.child.id(),
            coordinates: self.order.point.coordinates().collect(),
            stop: self.stop.clone(),
            exit: exited.subscribe(),
            is_local: true,
            has_remote_owner: self.config.remote_owner.is_some(),
        };
        self.node.children.insert(id, child);
        let _ = report.send(Ok(id));

        let end = self.await_end(id, &mut process);
        let cause = match self.kill.run_until_cancelled(end).await {
            Some(cause) => cause,
            None => process.end(Duration::ZERO).await,
        };
        let _ = exited.send(Some(cause.clone()));
        declare_dead(&self.node, id, cause).await;

        process.clean_up().await;
        self.node.children.remove(&id);
    }

    /// Gives the running child, or else why it didn't start. By then nothing is left of it.
    async fn start(&self) -> Result<(ProcId, Process), String> {
        let mut process = {
            // Let heartbeats through between one spawn and the next.
            let _one_at_a_time = self.node.spawning.lock().await;
            tokio::task::yield_now().await;
            self.spawn().map_err(|error| error.to_string())?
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

    fn spawn(&self) -> Result<Process, BoxError> {
        let Command {
            program,
            args,
            rerun,
        } = &self.config.command;
        if *rerun == Rerun::UnknownTest {
            return Err(NO_TEST.into());
        }

        let mut command = process::Command::new(program);
        for (name, _) in env::vars_os() {
            if self.order.is_on_host && name.to_str().is_some_and(is_rank_variable) {
                command.env_remove(name);
            }
        }

        let (lifeline, input) = OwnerEnd::new(&self.config)?;
        let mut child = command
            .args(args)
            .envs(self.order.environment.iter().cloned())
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
        let tag = self.order.point.to_string();
        let owner = self.config.remote_owner;
        let printer = owner.map(|owner| Printer::on(owner, &self.node));
        let in_test = args.iter().any(|arg| arg == "--nocapture");
        let output = tokio::spawn(async move {
            let (_, last_error) = tokio::join!(
                forward(stdout, &tag, Sink::Stdout, printer.as_ref(), in_test),
                forward(stderr, &tag, Sink::Stderr, printer.as_ref(), in_test)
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
            () = self.kill.cancelled() => "its owner is gone".to_owned(),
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

/// Gives the verdict on a child whose process has ended.
pub(super) async fn declare_dead(node: &Node, child: ProcId, cause: Cause) {
    if let Some(link) = node.any_link_with(child) {
        let _ = timeout(LAST_FRAMES_WAIT, link.ended()).await;
    }
    node.mark_dead(child, cause);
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
