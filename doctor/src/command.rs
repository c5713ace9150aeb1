//! The command line.

use std::{ffi::OsString, io::Write};

use clap::Parser;

use crate::report::examine;

const NAME: &str = "rdma-doctor";

/// Shows this machine's RDMA devices, limits and GPUs, and tries a transfer on each transport.
///
/// The exit status is 1 if a transport that is present fails, or a setting is bad.
#[derive(Parser)]
#[command(name = NAME, version)]
struct Arguments {
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
}

/// Runs the `rdma-doctor` command in this process, and returns its exit status.
///
/// `arguments` are those after the program's name. The report goes to standard output, as text, or
/// with `--json` as one JSON object. This blocks as [`examine`] does, and never exits the process.
///
/// | Status | Meaning |
/// |---|---|
/// | 0 | The machine is healthy, or `--help` or `--version` was given. |
/// | 1 | It is not. See [`Report::is_healthy`](crate::Report::is_healthy). |
/// | 2 | The arguments are wrong. The usage goes to standard error. |
///
/// ```
/// assert_eq!(rdma_doctor::run(["--version"]), 0);
/// assert_eq!(rdma_doctor::run(["--no-such-flag"]), 2);
/// ```
pub fn run(arguments: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    let mut command_line = vec![OsString::from(NAME)];
    command_line.extend(arguments.into_iter().map(Into::into));

    let arguments = match Arguments::try_parse_from(command_line) {
        Ok(arguments) => arguments,
        // `--help` and `--version` end here too.
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };

    let report = examine();
    let text = if arguments.json {
        format!("{}\n", serde_json::json!(report))
    } else {
        report.to_string()
    };

    // A reader such as `head` may have left already.
    let _ = std::io::stdout().write_all(text.as_bytes());

    if report.is_healthy() { 0 } else { 1 }
}
