//! The child's side of spawning.

use std::{
    env,
    ffi::OsString,
    fs::File,
    io::{self, Read, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    process,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use rustix::process::{Signal, set_parent_process_death_signal};

use crate::{
    BoxError, ProcId,
    boot::{Config, Program, boot},
    codec,
    fork::CloseOnFork,
    net::Stream,
};

/// Holds the owner's process id, so that the child's own children don't take themselves for procs.
pub(super) const OWNER_VARIABLE: &str = "ACTIX_MESH_OWNER_PID";

pub(super) type Started = Result<ProcId, String>;

/// The command that reruns this program or, on a test's thread, this one test.
pub(crate) fn current_command() -> Vec<OsString> {
    let path = env::current_exe().unwrap_or_default();
    // Cargo ends a test binary's name with a hash.
    let suffix = path
        .to_str()
        .and_then(|path| Some(path.rsplit_once('-')?.1));
    let is_cargo_test =
        suffix.is_some_and(|hash| hash.len() == 16 && u64::from_str_radix(hash, 16).is_ok());
    let args = match std::thread::current().name() {
        Some(test) if is_cargo_test && test != "main" => [
            test,
            "--exact",
            "--nocapture",
            "--include-ignored",
            "--quiet",
        ]
        .map(OsString::from)
        .to_vec(),
        _ => env::args_os().skip(1).collect(),
    };
    // After a rebuild the path names another file, or none, while this link still names the running one.
    let program = if path.exists() {
        path.into()
    } else {
        "/proc/self/exe".into()
    };
    [program].into_iter().chain(args).collect()
}

/// In a child, the status to exit with.
pub(crate) fn serve_if_child(program: &Program) -> Option<i32> {
    static SERVING: AtomicBool = AtomicBool::new(false);
    let owner = env::var(OWNER_VARIABLE)
        .ok()
        .and_then(|pid| pid.parse().ok());
    if owner != Some(std::os::unix::process::parent_id()) {
        // An orphan must not go on to run the owner's part of the program.
        return (owner.is_some() && !SERVING.load(SeqCst) && take_config().is_ok()).then_some(1);
    }
    if SERVING.swap(true, SeqCst) {
        return None;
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

/// Marks a lifeline's first bytes, to tell it from any other input.
pub(super) const GREETING: &[u8; 8] = b"lifeline";

fn take_config() -> Result<(UnixStream, Config), BoxError> {
    let mut header = [0; 12];
    let flags = rustix::net::RecvFlags::PEEK | rustix::net::RecvFlags::DONTWAIT;
    rustix::net::recv(io::stdin(), &mut header, flags)?;
    let (greeting, length) = header.split_at(GREETING.len());
    if greeting != GREETING {
        return Err("its standard input is not from its owner".into());
    }
    let mut bytes = vec![0; header.len() + u32::from_le_bytes(length.try_into()?) as usize];
    let mut lifeline = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    lifeline.read_exact(&mut bytes)?;
    Ok((lifeline, codec::decode(&bytes[header.len()..])?))
}

fn serve(program: Program) -> Result<(), BoxError> {
    // The signal comes when the owner's I/O thread ends, which outlives its proc. It also reaches a stopped child.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let (lifeline, config) = take_config()?;
    let lifeline = CloseOnFork::new(lifeline);
    tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()?
        .block_on(async {
            let proc = boot(config, program).await;
            let started: Started = proc
                .as_ref()
                .map(|proc| proc.id())
                .map_err(ToString::to_string);
            let bytes = codec::encode(&started)?;
            // Made first, so that a proc that has started opens nothing more unasked.
            let mut watched = Stream::new(lifeline.try_clone()?.into())?;
            (&*lifeline).write_all(&[&(bytes.len() as u32).to_le_bytes()[..], &bytes].concat())?;
            let Ok(proc) = proc else { process::exit(1) };
            tokio::select! {
                _ = tokio::io::AsyncReadExt::read_u8(&mut watched) => proc.stop().await,
                () = proc.stopped() => {}
            }
            Ok(())
        })
}
