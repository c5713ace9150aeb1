//! The child's side of spawning.
//!
//! A child runs its owner's program from the start. When that reaches its builder, the child finds
//! out here that it is one, and serves as a proc in place of going on.

use std::{
    env,
    io::{self, Write},
    os::unix::process::parent_id,
    process,
    sync::{
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    time::Duration,
};

use actix_mesh_runtime::{block_on, spawn_thread};
use futures_util::future::OptionFuture;
use rustix::process::{Signal, getpid, kill_process, set_parent_process_death_signal};
use tokio::{task::spawn_blocking, time::timeout};

use super::{host::Hosting, lifeline::ChildEnd, output::Printing, signals, warden};
use crate::{
    BoxError, Cause, Proc, ProcId,
    boot::{Config, Program, boot},
};

/// Holds the parent's process id, so that the child's own children don't take themselves for procs.
pub(super) const OWNER_VARIABLE: &str = "ACTIX_MESH_OWNER_PID";

const SUCCESS: i32 = 0;
const FAILURE: i32 = 1;

/// In a child, serves and gives the status to exit with. Elsewhere it gives `None`.
pub(crate) fn serve_if_child(program: &Program) -> Option<i32> {
    /// Once the child serves, its actors may build further procs like any other program.
    static IS_SERVING: AtomicBool = AtomicBool::new(false);

    let owner: u32 = env::var(OWNER_VARIABLE).ok()?.parse().ok()?;
    if owner != parent_id() {
        // Either this process only inherited the variable, or its owner has died. Such an orphan
        // has a lifeline, and must not go on to run the owner's part of the program.
        let is_orphan = !IS_SERVING.load(SeqCst) && ChildEnd::take().is_ok();
        return is_orphan.then_some(FAILURE);
    }
    if IS_SERVING.swap(true, SeqCst) {
        return None;
    }

    // The signal comes when the owner's I/O thread ends, which outlives its proc. It also reaches a
    // stopped child. The request is this thread's, which lasts until the process exits.
    if set_parent_process_death_signal(Some(Signal::KILL)).is_err() {
        eprintln!("actix-mesh: a spawned proc can't tie its life to its owner's");
        return Some(FAILURE);
    }

    let status = match serve_on_new_thread(program.clone()) {
        Ok(()) => SUCCESS,
        Err(error) => {
            eprintln!("actix-mesh: a spawned proc can't serve: {error}");
            FAILURE
        }
    };
    let _ = io::stdout().flush();
    Some(status)
}

/// The caller may be inside a runtime, where no other can block.
fn serve_on_new_thread(program: Program) -> Result<(), BoxError> {
    let (report, served) = mpsc::channel();
    spawn_thread("mesh-child", move || {
        let _ = report.send(serve(program));
    })?;

    served.recv().map_err(|_| "its thread panicked")?
}

fn serve(mut program: Program) -> Result<(), BoxError> {
    program.add_plugin(Printing);
    program.add_plugin(Hosting);

    let (lifeline, config) = ChildEnd::take()?;
    warden::start(lifeline.as_fd()).map_err(|error| format!("can't start its warden: {error}"))?;

    block_on(run(&lifeline, config, program))?
}

async fn run(lifeline: &ChildEnd, config: Config, program: Program) -> Result<(), BoxError> {
    // These come first, so that a proc that has started opens nothing more unasked.
    let stop_requested = lifeline.stop_requested()?;
    let deferring_signals = if config.stop_on_signals {
        Some(signals::defer_to_owner(|| lifeline.tell_signalled())?)
    } else {
        None
    };

    let remote_owner = config.remote_owner;
    let proc = match boot(config, program).await {
        Ok(proc) => proc,
        Err(error) => {
            lifeline.tell_started(&Err(error.to_string()))?;
            process::exit(FAILURE);
        }
    };
    lifeline.tell_started(&Ok(proc.id()))?;

    if let Some(owner) = remote_owner {
        die_with(owner, &proc);
    }

    tokio::select! {
        () = stop_requested => proc.stop().await,
        () = proc.stopped() => {}
        Some(()) = OptionFuture::from(deferring_signals) => {}
    }
    Ok(())
}

/// Does for an owner on another host what the kernel does for a parent. The host sees to that too,
/// but it may be the one that hangs.
fn die_with(owner: ProcId, proc: &Proc) {
    /// That host may no longer read this process's output.
    const LAST_WORDS_WAIT: Duration = Duration::from_millis(100);

    // A clean stop is left to run its course.
    let stopping = proc.node.stopping.clone();
    let ended = stopping.run_until_cancelled_owned(proc.ended(owner));

    proc.node.spawn(async move {
        let Some(cause) = ended.await.filter(|cause| *cause != Cause::LocalStop) else {
            return;
        };

        let explain = move || eprintln!("actix-mesh: this proc's owner {owner} is gone: {cause}");
        let _ = timeout(LAST_WORDS_WAIT, spawn_blocking(explain)).await;
        let _ = kill_process(getpid(), Signal::KILL);
    });
}
