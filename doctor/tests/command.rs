//! Runs the command as a user does.

use std::process::{Command, Output};

use serde_json::Value;

const DOCTOR: &str = env!("CARGO_BIN_EXE_rdma-doctor");

fn report(command: &mut Command) -> (Option<i32>, Value) {
    let Output { status, stdout, .. } = command.arg("--json").output().unwrap();
    (status.code(), serde_json::from_slice(&stdout).unwrap())
}

fn trials<'a>(report: &'a Value, transport: &str) -> Vec<&'a Value> {
    report["transfers"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|trial| trial["transport"] == transport)
        .collect()
}

fn problem(trial: &Value) -> &str {
    trial["problem"].as_str().unwrap()
}

#[test]
fn each_transport_works_or_is_explained() {
    let (code, report) = report(Command::new(DOCTOR).env("ACTIX_RDMA_TRANSPORTS", "tcp"));
    assert_eq!(code == Some(0), report["healthy"] == true);
    for transport in ["loopback", "shm", "tcp"] {
        assert_eq!(trials(&report, transport)[0]["status"], "ok", "{report}");
    }
    let verbs = trials(&report, "verbs")[0];
    assert_eq!(
        verbs["status"] == "missing",
        !actix_rdma::ibverbs_supported(),
        "{report}"
    );
    assert!(
        verbs["status"] == "ok"
            || problem(verbs).len() > 20 && !problem(verbs).contains("ACTIX_RDMA_TRANSPORTS"),
        "{verbs}"
    );
    assert_ne!(
        report["cuda"]["driver"].is_null(),
        report["cuda"]["problem"].is_null()
    );
}

#[test]
fn a_bad_setting_is_named_and_fails() {
    let output = Command::new(DOCTOR)
        .env("ACTIX_RDMA_DEVICES", "no_such_nic")
        .output()
        .unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(
        text.contains("ACTIX_RDMA_DEVICES is \"no_such_nic\"") && text.contains("Locked memory: "),
        "{text}"
    );
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(
        Command::new(DOCTOR)
            .arg("--jsno")
            .output()
            .unwrap()
            .status
            .code(),
        Some(2)
    );
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn verbs_works_on_every_port() {
    let (code, report) = report(Command::new(DOCTOR).env_remove("ACTIX_RDMA_DEVICES"));
    let statuses: Vec<_> = trials(&report, "verbs")
        .iter()
        .map(|trial| &trial["status"])
        .collect();
    assert!(code == Some(0) && statuses == ["ok"; 5], "{report}");
    assert_eq!(report["ports"][0]["gids"][1]["address"], "192.0.2.1");
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn verbs_under_a_low_locked_memory_limit_gets_the_cure() {
    let limited = "ulimit -l 64 && exec setpriv --bounding-set -ipc_lock \"$@\"";
    let (code, report) = report(Command::new("bash").args(["-c", limited, "-", DOCTOR]));
    assert!(
        code == Some(1) && problem(trials(&report, "verbs")[0]).contains("ulimit -l unlimited"),
        "{report}"
    );
    assert!(
        report["locked_memory"]["limit"] == 65536 && report["locked_memory"]["advice"].is_string()
    );
}
