//! The child's side of spawning.

use std::{
    env,
    io::{self, Write},
    process,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use futures_util::future::OptionFuture;
use rustix::process::{Signal, set_parent_process_death_signal};

use super::{lifeline::ChildEnd, signals, warden};
use crate::{
    BoxError,
    boot::{Config, Program, boot},
};

/// Holds the owner's process id, so that the child's own children don't take themselves for procs.
pub(super) const OWNER_VARIABLE: &str = "ACTIX_MESH_OWNER_PID";

/// In a child, the status to exit with.
pub(crate) fn serve_if_child(program: &Program) -> Option<i32> {
    static SERVING: AtomicBool = AtomicBool::new(false);
    let owner = env::var(OWNER_VARIABLE)
        .ok()
        .and_then(|pid| pid.parse().ok());
    if owner != Some(std::os::unix::process::parent_id()) {
        // An orphan must not go on to run the owner's part of the program.
        return (owner.is_some() && !SERVING.load(SeqCst) && ChildEnd::take().is_ok()).then_some(1);
    }
    if SERVING.swap(true, SeqCst) {
        return None;
    }
    // The signal comes when the owner's I/O thread ends, which outlives its proc. It also reaches a stopped child. The
    // request is this thread's, which lasts until the process exits.
    if set_parent_process_death_signal(Some(Signal::KILL)).is_err() {
        eprintln!("actix-mesh: a spawned proc can't tie its life to its owner's");
        return Some(1);
    }
    let program = program.clone();
    // The caller may be inside a runtime, where no other can block.
    let served = std::thread::scope(|scope| scope.spawn(|| serve(program)).join());
    if let Ok(Err(error)) = &served {
        eprintln!("actix-mesh: a spawned proc can't serve: {error}");
    }
    let _ = io::stdout().flush();
    Some(if matches!(served, Ok(Ok(()))) { 0 } else { 1 })
}

fn serve(program: Program) -> Result<(), BoxError> {
    let (lifeline, config) = ChildEnd::take()?;
    warden::start(lifeline.as_fd()).map_err(|error| format!("can't start its warden: {error}"))?;

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()?;
    runtime.block_on(run(&lifeline, config, program))
}

async fn run(lifeline: &ChildEnd, config: Config, program: Program) -> Result<(), BoxError> {
    // These come first, so that a proc that has started opens nothing more unasked.
    let dismissed = lifeline.dismissed()?;
    let defer = || signals::defer_to_owner(|| lifeline.tell_signalled());
    let deferring = config.stop_on_signals.then(defer).transpose()?;

    let proc = boot(config, program).await;
    lifeline.tell_started(
        &proc
            .as_ref()
            .map(|proc| proc.id())
            .map_err(ToString::to_string),
    )?;
    let Ok(proc) = proc else { process::exit(1) };

    tokio::select! {
        () = dismissed => proc.stop().await,
        () = proc.stopped() => {}
        Some(()) = OptionFuture::from(deferring) => {}
    }
    Ok(())
}
