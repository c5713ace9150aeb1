//! What the kernel tells of a process on this host.

use std::fs;

/// Whether a signal or a debugger has stopped it.
pub(super) fn is_suspended(pid: u32) -> bool {
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();

    // The state follows the program's name, which is in brackets and may have any bytes.
    let after_name = stat.rsplit(|byte| *byte == b')').next();
    matches!(after_name, Some([b' ', b'T' | b't', ..]))
}

pub(super) fn command_line(pid: u32) -> Vec<String> {
    let words = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let words = String::from_utf8_lossy(&words);
    words.split_terminator('\0').map(str::to_owned).collect()
}

pub(super) fn host_name() -> String {
    let names = rustix::system::uname();
    names.nodename().to_string_lossy().into_owned()
}
