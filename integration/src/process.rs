//! Looks at, suspends and kills the processes that a test has started.

use std::{
    fs,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

/// How long a test waits for what must happen, even on an emulated, overloaded machine.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Waits for a condition that no event announces, such as one in `/proc`.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !holds().await {
        assert!(start.elapsed() < PATIENCE, "it never happened that {what}");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// A process, by its id.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Process(pub u32);

impl Process {
    pub fn current() -> Self {
        Self(std::process::id())
    }

    fn signal(self, signal: Signal) {
        assert_ne!(self, Self::current());

        let pid = Pid::from_raw(self.0 as i32).expect("ids are positive");
        kill_process(pid, signal).expect("it is a live child");
    }

    /// The paths in a folder of its `/proc` entry. There are none once it is gone.
    fn entries(self, folder: &str) -> impl Iterator<Item = std::path::PathBuf> + use<> {
        fs::read_dir(format!("/proc/{}/{folder}", self.0))
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
    }

    /// Returns once every thread has stopped.
    pub async fn suspend(self) {
        self.signal(Signal::STOP);

        let runs = |task: std::path::PathBuf| {
            fs::read_to_string(task.join("stat")).is_ok_and(|stat| !stat.contains(") T "))
        };
        eventually("the process stopped", async || {
            !self.entries("task").any(runs)
        })
        .await;
    }

    pub fn resume(self) {
        self.signal(Signal::CONT);
    }

    pub fn kill(self) {
        self.signal(Signal::KILL);
    }

    pub fn exists(self) -> bool {
        fs::exists(format!("/proc/{}", self.0)).unwrap_or(false)
    }

    /// A zombie exists, but doesn't run.
    pub fn is_running(self) -> bool {
        fs::read_to_string(format!("/proc/{}/stat", self.0))
            .is_ok_and(|stat| !stat.contains(") Z "))
    }

    pub fn descriptors(self) -> usize {
        self.entries("fd").count()
    }

    pub fn threads(self) -> usize {
        self.entries("task").count()
    }

    /// A figure of `/proc/PID/status`, such as `VmRSS`, in bytes.
    pub fn memory(self, field: &str) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0)).unwrap_or_default();
        let value = status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));

        let kib: usize = value
            .and_then(|value| value.split_whitespace().next()?.parse().ok())
            .expect("it is a live process");
        kib << 10
    }

    /// Makes `VmHWM` start again from what is resident now.
    pub fn reset_peak_memory(self) {
        fs::write(format!("/proc/{}/clear_refs", self.0), "5").expect("it is this user's process");
    }

    /// The processor time of the threads that it has now.
    pub fn cpu_time(self) -> Duration {
        let nanoseconds = |task: std::path::PathBuf| {
            let schedstat = fs::read_to_string(task.join("schedstat")).ok()?;
            schedstat.split(' ').next()?.parse::<u64>().ok()
        };

        Duration::from_nanos(self.entries("task").filter_map(nanoseconds).sum())
    }
}
