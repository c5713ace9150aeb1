//! Verbs beside perftest. In the guest:
//!
//! ```sh
//! integration/softroce/with-softroce \
//!     env ACTIX_RDMA_DEVICES=rxe0 ACTIX_TEST_OWNER_DEVICES=rxe1 target/release/bench verbs
//! ```

use std::{
    env, fs,
    net::TcpListener,
    process::{Command, Output, Stdio},
    time::Duration,
};

use actix_mesh::BoxError;
use actix_mesh_integration::{
    process::eventually,
    rig::{OWNER_DEVICES, Rig},
};

use crate::{
    report::{ROUNDS, Report, Row, Samples},
    setup::{Tensors, check, row},
    verbs::verbs_rig,
};

/// The 1 MiB ops in flight, for us and for perftest.
const IN_FLIGHT: usize = 32;

/// A perftest command on the first port that the environment variable `devices` allows.
fn perftest_on(program: &str, devices: &str, arguments: &[String]) -> Result<Command, BoxError> {
    let wanted = env::var(devices).unwrap_or_default();
    let wanted = wanted.split(',').next().unwrap_or_default().trim();
    let is_wanted = |name: &str| wanted.is_empty() || wanted.eq_ignore_ascii_case(name);

    let port = actix_rdma::devices()
        .into_iter()
        .find(|port| port.active && (is_wanted(&port.device) || is_wanted(&port.to_string())))
        .ok_or_else(|| format!("{devices} names no active port"))?;

    let mut command = Command::new(program);
    command.args(["-F", "-d", &port.device, "-i", &port.port.to_string()]);

    // A port with no LID is addressed by its GID.
    if port.lid.is_none()
        && let Some(gid) = port.default_gid()
    {
        command.arg(format!("--gid-index={}", gid.index));
    }

    command.args(arguments);
    Ok(command)
}

/// Connecting to find out would use up a perftest server's one connection.
fn is_listening(port: u16) -> bool {
    const LISTEN: &str = "0A";

    let suffix = format!(":{port:04X}");
    let listens = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        matches!(fields[..], [_, local, _, LISTEN, ..] if local.ends_with(&suffix))
    };

    ["/proc/net/tcp", "/proc/net/tcp6"]
        .iter()
        .flat_map(fs::read_to_string)
        .any(|table| table.lines().any(listens))
}

/// Runs `program` as a server on the owner's device and as a client on ours, and gives the
/// client's output.
async fn run_pair(program: &str, port: u16, arguments: &[String]) -> Result<Output, BoxError> {
    let mut client = perftest_on(program, "ACTIX_RDMA_DEVICES", arguments)?;
    let mut server = perftest_on(program, OWNER_DEVICES, arguments)?
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .map_err(|error| format!("can't start {program} ({error}); install perftest"))?;

    eventually("perftest listened", async || {
        // Listing sockets without a pause would take one of the guest's two processors.
        tokio::time::sleep(Duration::from_millis(100)).await;
        is_listening(port) || !matches!(server.try_wait(), Ok(None))
    })
    .await;

    let output = client.arg("127.0.0.1").output();
    server.kill()?;
    server.wait()?;
    Ok(output?)
}

/// The numbers that a line starts with.
fn leading_numbers(line: &str) -> Vec<f64> {
    line.split_whitespace()
        .map_while(|word| word.parse().ok())
        .collect()
}

/// One run of perftest: the time of each op.
async fn perftest(case: &str, bytes: usize) -> Result<Duration, BoxError> {
    let is_latency = bytes == 8;
    let program = format!("ib_{case}_{}", if is_latency { "lat" } else { "bw" });
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();

    let mut arguments = vec![format!("--size={bytes}"), format!("--port={port}")];
    if is_latency {
        arguments.push("--iters=200".to_owned());
    } else {
        arguments.push(format!("--iters={IN_FLIGHT}"));
        arguments.push(format!("--tx-depth={IN_FLIGHT}"));
    }
    let output = run_pair(&program, port, &arguments).await?;

    // The result is the last line of figures.
    let text = String::from_utf8_lossy(&output.stdout);
    let figures = text
        .lines()
        .map(leading_numbers)
        .rfind(|figures| figures.len() > 4);

    let seconds = match figures.as_deref() {
        Some([_, _, _, _, typical_us, ..]) if is_latency => typical_us / 1e6,
        Some([_, _, _, mib_per_s, ..]) => bytes as f64 / (mib_per_s * 1024.0 * 1024.0),
        _ => {
            let complaint = String::from_utf8_lossy(&output.stderr);
            return Err(format!("{program} failed: {complaint}").into());
        }
    };
    Ok(Duration::from_secs_f64(seconds))
}

fn perftest_row(case: &str, bytes: usize, samples: &Samples) -> Row {
    Row::new(case, "verbs", bytes)
        .with("peer", "perftest")
        .timed(samples)
}

/// perftest's write latency is half a ping-pong, which no completion of ours compares with, so only
/// reads are timed.
async fn latency(report: &Report, rig: &Rig) -> Result<(), BoxError> {
    const WRITABLE: [bool; 2] = [true, false];

    let remotes = [
        rig.expose(8, 1, WRITABLE[0]).await,
        rig.expose(8, 2, WRITABLE[1]).await,
    ];
    let locals = [rig.local(8, 0), rig.local(8, 0)];

    let mut ours = <[Samples; 2]>::default();
    let mut theirs = Samples::default();
    for _ in 0..ROUNDS {
        theirs.push(perftest("read", 8).await?);

        for ((ours, remote), local) in ours.iter_mut().zip(&remotes).zip(&locals) {
            let read = async || {
                let read = rig.rdma.read(remote, local.clone());
                read.await.expect("the owner lives");
            };
            ours.round(read).await;
        }
    }

    report.print(perftest_row("read", 8, &theirs));
    for (ours, writable) in ours.iter().zip(WRITABLE) {
        let row = row("read", rig, 8, ours).with("writable", writable);
        report.print(row.against("perftest", &theirs));
    }
    check(rig, &remotes, &locals).await
}

async fn bandwidth(report: &Report, rig: &Rig, case: &str) -> Result<(), BoxError> {
    const BYTES: usize = 1 << 20;

    let tensors = Tensors::plan(rig, &[BYTES; IN_FLIGHT], case, true).await?;

    let mut ours = Samples::default();
    let mut theirs = Samples::default();
    for _ in 0..ROUNDS {
        theirs.push(perftest(case, BYTES).await?);
        ours.round(async || tensors.transfer(rig).await).await;
    }

    report.print(perftest_row(case, BYTES, &theirs));
    let row = row(case, rig, BYTES, &ours.per(IN_FLIGHT)).with("writable", true);
    report.print(row.against("perftest", &theirs));
    tensors.check(rig).await
}

pub async fn beside_perftest(report: &Report) -> Result<(), BoxError> {
    let rig = verbs_rig().await?;

    latency(report, &rig).await?;
    bandwidth(report, &rig, "read").await?;
    bandwidth(report, &rig, "write").await?;

    rig.proc.stop().await;
    Ok(())
}
