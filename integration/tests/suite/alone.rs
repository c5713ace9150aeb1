//! For tests that limit or measure their own process, and so can't share it.

const VARIABLE: &str = "ACTIX_TEST_ALONE";

/// Runs the calling test again in a new process, and gives true once it has passed there with no
/// panic on any thread. In that process, and in the procs that it spawns, it gives false.
pub fn passed_alone() -> bool {
    if std::env::var_os(VARIABLE).is_some() {
        return false;
    }

    let output = std::process::Command::new(std::env::current_exe().unwrap())
        .args([
            std::thread::current().name().unwrap(),
            "--exact",
            "--nocapture",
            "--include-ignored",
        ])
        // Otherwise each thread reserves 64 MiB of addresses, at a moment of its own.
        .envs([(VARIABLE, "1"), ("MALLOC_ARENA_MAX", "1")])
        .output()
        .unwrap();
    let log = [output.stdout, output.stderr].concat();
    let log = String::from_utf8_lossy(&log);
    println!("{log}");
    assert!(
        output.status.success() && log.contains(" 1 passed") && !log.contains("panicked"),
        "{}",
        output.status
    );
    true
}
