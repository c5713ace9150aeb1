//! The command that starts a child: this program again or, in a test, this one test.

use std::{
    env,
    ffi::OsString,
    fs::File,
    io::{self, Read},
    sync::LazyLock,
};

use serde::{Deserialize, Serialize};

/// After a rebuild the program's path names another file, or none, while this link still names the
/// running one.
const RUNNING_PROGRAM: &str = "/proc/self/exe";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Command {
    pub program: OsString,
    pub args: Vec<OsString>,
    pub rerun: Rerun,
}

/// What a child runs again.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Rerun {
    /// The whole program, with the same arguments.
    Program,
    /// The test that has the name of the thread that started the proc, if there is one.
    Test,
    /// That thread has no name. The command would run every test, so it must not be run.
    UnknownTest,
}

impl Command {
    /// The command that brings a child to where this thread is.
    pub fn current() -> Self {
        let program = match env::current_exe() {
            Ok(path) if path.exists() => path.into(),
            _ => RUNNING_PROGRAM.into(),
        };

        if !is_under_test_harness() {
            let args = env::args_os().skip(1).collect();
            return Self {
                program,
                args,
                rerun: Rerun::Program,
            };
        }

        // The harness names each test's thread after that test.
        match std::thread::current().name() {
            Some(test) if !test.starts_with('-') => {
                let args = [
                    test,
                    "--exact",
                    "--nocapture",
                    "--include-ignored",
                    "--quiet",
                ];
                let args = args.map(OsString::from).into();
                Self {
                    program,
                    args,
                    rerun: Rerun::Test,
                }
            }
            _ => Self {
                program,
                args: Vec::new(),
                rerun: Rerun::UnknownTest,
            },
        }
    }
}

/// Rust's test harness runs no test on the main thread, and its programs can have any name. So this
/// looks in the program for a variable that only the harness reads.
fn is_under_test_harness() -> bool {
    static HAS_HARNESS: LazyLock<bool> = LazyLock::new(|| {
        // Spelt out, it would be in every program.
        let variable = std::hint::black_box("rust_test_shuffle_seed").to_uppercase();
        let found =
            File::open(RUNNING_PROGRAM).and_then(|file| contains(file, variable.as_bytes()));
        found.unwrap_or(false)
    });

    let is_main_thread = rustix::thread::gettid() == rustix::process::getpid();
    !is_main_thread && *HAS_HARNESS
}

/// Searches a file of any size, a piece at a time.
fn contains(mut file: impl Read, part: &[u8]) -> io::Result<bool> {
    let mut window = Vec::new();
    while file.by_ref().take(256 << 10).read_to_end(&mut window)? > 0 {
        if memchr::memmem::find(&window, part).is_some() {
            return Ok(true);
        }

        // The end stays, since a match may straddle two pieces.
        window.drain(..window.len().saturating_sub(part.len()));
    }
    Ok(false)
}
