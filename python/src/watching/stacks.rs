//! Takes the stacks of the interpreter's threads and tasks.
//!
//! A thread of its own asks the package's `_stacks.py`. If that doesn't answer in time, as when
//! another thread keeps the GIL, [`faulthandler`] gives the threads' stacks without it. Only one
//! such thread waits at a time, however often a process that hangs is asked.

use std::{
    path::PathBuf,
    pin::pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use actix_mesh::status::{Frame, Stack, Stacks};
use actix_mesh_runtime::{PerProcess, spawn_thread};
use pyo3::prelude::*;
use tokio::{
    sync::{Mutex, oneshot},
    task::spawn_blocking,
    time::timeout,
};

use super::faulthandler;
use crate::{activity::Activity, callback::call};

const GIL_IS_HELD: &str = "a thread keeps the GIL, so tasks and source lines are missing";

/// Held by the thread that asks Python.
static ASKING: PerProcess<Arc<Mutex<()>>> = PerProcess::new();
/// That thread has had the GIL, and is at work.
static IS_ANSWERING: AtomicBool = AtomicBool::new(false);
static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();

struct Interpreter {
    main_thread: u64,
    /// How the paths of the files that run every actor's calls begin.
    plumbing: [String; 3],
}

pub(super) fn prepare(py: Python<'_>) -> PyResult<()> {
    let threading = py.import("threading")?;
    let main_thread = threading.call_method0("main_thread")?.getattr("ident")?;
    let threading_file: PathBuf = threading.getattr("__file__")?.extract()?;
    let package_file: PathBuf = py.import("actix_mesh")?.getattr("__file__")?.extract()?;

    let plumbing = [
        threading_file.with_file_name("asyncio/"),
        package_file.with_file_name("_"),
        threading_file,
    ];
    let _already_set = INTERPRETER.set(Interpreter {
        main_thread: main_thread.extract()?,
        plumbing: plumbing.map(|path| path.to_string_lossy().into_owned()),
    });
    Ok(())
}

/// A thread's id and name, the number of tasks or 0, and each frame's file, line, function and
/// source.
type Described = (u64, String, usize, Vec<(String, u32, String, String)>);

/// It must be polled within a tokio runtime.
pub(super) async fn take(patience: Duration) -> Stacks {
    let mut asking = pin!(ask_python());
    let mut answer = timeout(patience, &mut asking).await;

    // Python is only busy, and stacks that keep changing can't be read without the GIL.
    if answer.is_err() && IS_ANSWERING.load(Relaxed) {
        answer = timeout(patience, &mut asking).await;
    }

    let note = match answer {
        Ok(Ok(described)) => {
            let stacks = described.into_iter().filter_map(from_python).collect();
            return Stacks { stacks, note: None };
        }
        Ok(Err(reason)) => format!("tasks and source lines are missing: {reason}"),
        Err(_) => GIL_IS_HELD.to_owned(),
    };

    match spawn_blocking(faulthandler::dump)
        .await
        .unwrap_or_else(|lost| Err(lost.into()))
    {
        Ok(threads) => Stacks {
            stacks: threads.into_iter().filter_map(from_faulthandler).collect(),
            note: Some(note),
        },
        Err(error) => Stacks {
            stacks: Vec::new(),
            note: Some(format!("{note}, and so are the threads' stacks: {error}")),
        },
    }
}

async fn ask_python() -> Result<Vec<Described>, String> {
    let permit = ASKING.get_or_init(Arc::default).clone().lock_owned().await;
    let (report, described) = oneshot::channel();

    let ask = move || {
        let _permit = permit;
        Python::try_attach(|py| {
            if !report.is_closed() {
                IS_ANSWERING.store(true, Relaxed);
                let _too_late = report.send(describe(py).map_err(|error| error.to_string()));
                IS_ANSWERING.store(false, Relaxed);
            }
        });
    };
    spawn_thread("mesh-stacks", ask).map_err(|error| error.to_string())?;

    described.await.map_err(|_| "the interpreter is exiting")?
}

fn describe(py: Python<'_>) -> PyResult<Vec<Described>> {
    let import = py.import("builtins")?.getattr("__import__")?;
    let module = call(&import, ("actix_mesh._stacks",))?.getattr("_stacks")?;
    call(&module.getattr("describe")?, ())?.extract()
}

fn from_python((thread, name, tasks, frames): Described) -> Option<Stack> {
    let frames = frames
        .into_iter()
        .map(|(file, line, function, source)| Frame {
            file,
            line,
            function,
            source,
        });
    finish(thread, name, tasks, frames.collect())
}

fn from_faulthandler((thread, frames): (u64, Vec<Frame>)) -> Option<Stack> {
    let name = if thread == INTERPRETER.get()?.main_thread {
        "MainThread".to_owned()
    } else {
        format!("{thread:#x}")
    };
    finish(thread, name, 0, frames)
}

/// Names the stack's actor, and leaves out the frames that every call of an actor begins with.
fn finish(thread: u64, name: String, tasks: usize, mut frames: Vec<Frame>) -> Option<Stack> {
    let actor = Activity::all()
        .into_iter()
        .find(|actor| actor.thread == thread);

    if actor.is_some() {
        let plumbing = &INTERPRETER.get()?.plumbing;
        let is_users = |frame: &Frame| !plumbing.iter().any(|path| frame.file.starts_with(path));

        match frames.iter().position(is_users) {
            Some(first) => drop(frames.drain(..first)),
            None if tasks > 0 => return None,
            None => drop(frames.drain(..frames.len().saturating_sub(1))),
        }
    }
    if frames.is_empty() {
        return None;
    }

    Some(Stack {
        thread: actor
            .as_ref()
            .map_or(name, |actor| format!("actor {}", actor.name)),
        actor: actor.map(|actor| actor.name.to_string()),
        tasks,
        frames,
    })
}
