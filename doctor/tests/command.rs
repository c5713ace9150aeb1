//! Runs the command as a user does.

use std::process::Command;

use serde_json::Value;

const DOCTOR: &str = env!("CARGO_BIN_EXE_rdma-doctor");

/// One run with `--json`.
struct Run {
    code: Option<i32>,
    report: Value,
}

impl Run {
    fn of(command: &mut Command) -> Self {
        let output = command.arg("--json").output().unwrap();
        Self {
            code: output.status.code(),
            report: serde_json::from_slice(&output.stdout).unwrap(),
        }
    }
}

fn trials<'a>(report: &'a Value, transport: &str) -> Vec<&'a Value> {
    let all = report["transfers"].as_array().unwrap();
    all.iter()
        .filter(|trial| trial["transport"] == transport)
        .collect()
}

fn problem(trial: &Value) -> &str {
    trial["problem"].as_str().unwrap()
}

#[test]
fn each_transport_works_or_is_explained() {
    // The doctor forces each transport, whatever the environment allows.
    let Run { code, report } = Run::of(Command::new(DOCTOR).env("ACTIX_RDMA_TRANSPORTS", "tcp"));
    for transport in ["loopback", "shm", "tcp"] {
        assert_eq!(trials(&report, transport)[0]["status"], "ok", "{report}");
    }

    let verbs = trials(&report, "verbs")[0];
    let is_missing = verbs["status"] == "missing";
    assert_eq!(is_missing, !actix_rdma::ibverbs_supported(), "{report}");
    if verbs["status"] != "ok" {
        assert!(problem(verbs).len() > 20, "{verbs}");
        assert!(!problem(verbs).contains("ACTIX_RDMA_TRANSPORTS"), "{verbs}");
    }

    // A missing transport is no fault, and a failed one is.
    let all = report["transfers"].as_array().unwrap();
    let is_healthy = all.iter().all(|trial| trial["status"] != "failed");
    assert_eq!(report["healthy"], is_healthy, "{report}");
    assert_eq!(code == Some(0), is_healthy);

    let cuda = &report["cuda"];
    assert_ne!(cuda["driver"].is_null(), cuda["problem"].is_null());
}

#[test]
fn a_bad_setting_is_named_and_fails() {
    let output = Command::new(DOCTOR)
        .env("ACTIX_RDMA_DEVICES", "no_such_nic")
        .output()
        .unwrap();
    let text = String::from_utf8(output.stdout).unwrap();

    let complaint = "ACTIX_RDMA_DEVICES is \"no_such_nic\"";
    assert!(text.contains(complaint), "{text}");
    assert!(text.contains("Locked memory: "), "{text}");
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn a_bad_setting_that_the_trials_override_fails_too() {
    for (name, value) in [
        ("ACTIX_MESH_TLS", "maybe"),
        ("ACTIX_RDMA_TRANSPORTS", "rdma"),
    ] {
        let Run { code, report } = Run::of(Command::new(DOCTOR).env(name, value));
        assert!(
            report["bad_setting"].as_str().unwrap().contains(name),
            "{report}"
        );
        assert_eq!(code, Some(1));
    }
}

#[test]
fn a_kernel_that_cannot_watch_pages_is_named_and_is_no_fault() {
    let usual = Run::of(&mut Command::new(DOCTOR));
    let can_watch = actix_rdma::can_watch_pages().is_ok();
    assert_eq!(usual.report["kept_registrations"]["possible"], can_watch);

    let old = Run::of(Command::new("setarch").args(["--uname-2.6", DOCTOR]));
    let kept = &old.report["kept_registrations"];
    assert_eq!(kept["possible"], false);
    assert!(problem(kept).contains("Linux 5.15"), "{kept}");
    assert_eq!(old.code, usual.code);
}

#[test]
fn an_unknown_flag_is_a_usage_error() {
    let output = Command::new(DOCTOR).arg("--jsno").output().unwrap();
    assert_eq!(output.status.code(), Some(2));
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn verbs_works_on_every_port() {
    let Run { code, report } = Run::of(Command::new(DOCTOR).env_remove("ACTIX_RDMA_DEVICES"));
    let trials = trials(&report, "verbs");
    let statuses: Vec<_> = trials.iter().map(|trial| &trial["status"]).collect();

    assert_eq!(code, Some(0), "{report}");
    assert_eq!(statuses, ["ok"; 5], "{report}");
    assert_eq!(report["ports"][0]["gids"][1]["address"], "192.0.2.1");
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn verbs_under_a_low_locked_memory_limit_gets_the_cure() {
    let limited = "ulimit -l 64 && exec setpriv --bounding-set -ipc_lock \"$@\"";
    let Run { code, report } = Run::of(Command::new("bash").args(["-c", limited, "-", DOCTOR]));
    let verbs = trials(&report, "verbs")[0];

    assert_eq!(code, Some(1), "{report}");
    assert!(problem(verbs).contains("ulimit -l unlimited"), "{report}");
    assert_eq!(report["locked_memory"]["limit"], 65536);
    assert!(report["locked_memory"]["advice"].is_string());
}
