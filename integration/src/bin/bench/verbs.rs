//! Verbs beside perftest, and what each op of a warm batch costs the processor. In the guest:
//!
//!     integration/softroce/with-softroce env ACTIX_RDMA_DEVICES=rxe0 ACTIX_TEST_OWNER_DEVICES=rxe1 \
//!         target/release/bench verbs verbs_allocations verbs_instructions

use std::{
    env, fs,
    net::TcpListener,
    process::{Command, Stdio},
    time::Duration,
};

use actix_mesh::BoxError;
use actix_mesh_integration::{
    data::Kind,
    process::{PATIENCE, eventually},
    rig::{OWNER_DEVICES, Rig, Setup},
};
use actix_rdma::{Batch, Handle, Region, Transport};

use crate::{
    allocations,
    report::{ROUNDS, Report, Row, Samples},
    transfers::{check, rig, row},
};

/// The 1 MiB ops in flight, for us and for perftest.
const IN_FLIGHT: usize = 32;
const TENSORS: usize = 2048;
const TENSOR_BYTES: usize = 256;
const WARM_RUNS: usize = 4;

async fn verbs_rig() -> Result<Rig, BoxError> {
    if !actix_rdma::ibverbs_supported() {
        return Err("this case needs an RDMA device; integration/softroce/with-softroce gives it one".into());
    }
    Ok(rig(Setup::new(Transport::Verbs, Kind::Allocated)).await)
}

async fn plan(
    rig: &Rig,
    sizes: &[usize],
    writable: bool,
    write: bool,
) -> Result<(Vec<Handle>, Vec<Region>, Batch), BoxError> {
    let (remotes, mut batch) = (rig.expose_all(sizes, 1, writable).await, Batch::new());
    let locals: Vec<_> = sizes.iter().map(|len| rig.local(*len, 0)).collect();
    for (remote, local) in remotes.iter().zip(&locals) {
        if write { batch.write(remote, local) } else { batch.read(remote, local) }?;
    }
    Ok((remotes, locals, batch))
}

/// A perftest command on the first port that the environment variable `devices` allows.
fn perftest_on(program: &str, devices: &str, arguments: &[String]) -> Result<Command, BoxError> {
    let wanted = env::var(devices).unwrap_or_default();
    let wanted = wanted.split(',').next().unwrap_or_default().trim();
    let is_wanted = |name: &str| wanted.is_empty() || wanted.eq_ignore_ascii_case(name);
    let port = actix_rdma::devices()
        .into_iter()
        .find(|port| port.active && (is_wanted(&port.device) || is_wanted(&port.to_string())));
    let port = port.ok_or_else(|| format!("{devices} names no active port"))?;
    let gid = port.default_gid().filter(|_| port.lid.is_none()).map(|gid| format!("--gid-index={}", gid.index));
    let mut command = Command::new(program);
    command.args(["-F", "-d", &port.device, "-i", &port.port.to_string()]).args(gid).args(arguments);
    Ok(command)
}

/// Connecting to find out would use up a perftest server's one connection.
fn is_listening(port: u16) -> bool {
    let listens = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        matches!(fields[..], [_, local, _, "0A", ..] if local.ends_with(&format!(":{port:04X}")))
    };
    ["/proc/net/tcp", "/proc/net/tcp6"].iter().flat_map(fs::read_to_string).any(|table| table.lines().any(listens))
}

/// One run of perftest: the time of each op.
async fn perftest(case: &str, bytes: usize) -> Result<Duration, BoxError> {
    let (is_latency, port) = (bytes == 8, TcpListener::bind("127.0.0.1:0")?.local_addr()?.port());
    let program = format!("ib_{case}_{}", if is_latency { "lat" } else { "bw" });
    let amount = if is_latency { "--iters=500".to_owned() } else { format!("--iters={0} --tx-depth={0}", IN_FLIGHT) };
    let arguments: Vec<_> = format!("--size={bytes} --port={port} {amount}").split(' ').map(str::to_owned).collect();
    let mut client = perftest_on(&program, "ACTIX_RDMA_DEVICES", &arguments)?;
    let server = perftest_on(&program, OWNER_DEVICES, &arguments)?.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    let mut server = server.map_err(|error| format!("can't start {program} ({error}); install perftest"))?;
    eventually("perftest listened", async || is_listening(port) || !matches!(server.try_wait(), Ok(None))).await;
    let output = client.arg("127.0.0.1").output();
    server.kill().and_then(|()| server.wait())?;
    let output = output?;
    let text = String::from_utf8_lossy(&output.stdout);
    let mut figures =
        text.lines().map(|line| line.split_whitespace().map_while(|word| word.parse().ok()).collect::<Vec<f64>>());
    match figures.rfind(|figures| figures.len() > 4).as_deref() {
        Some([_, _, _, _, typical_us, ..]) if is_latency => Ok(Duration::from_secs_f64(typical_us / 1e6)),
        Some([_, _, _, mib_per_s, ..]) => Ok(Duration::from_secs_f64(bytes as f64 / (mib_per_s * 1024.0 * 1024.0))),
        _ => Err(format!("{program} failed: {}", String::from_utf8_lossy(&output.stderr)).into()),
    }
}

/// perftest's write latency is half a ping-pong, which no completion of ours compares with, so only reads are timed.
async fn latency(report: &Report, rig: &Rig) -> Result<(), BoxError> {
    const WRITABLE: [bool; 2] = [true, false];
    let remotes = [rig.expose(8, 1, WRITABLE[0]).await, rig.expose(8, 2, WRITABLE[1]).await];
    let (locals, mut ours, mut theirs) =
        ([rig.local(8, 0), rig.local(8, 0)], <[Samples; 2]>::default(), Samples::default());
    for _ in 0..ROUNDS {
        theirs.push(perftest("read", 8).await?);
        for ((ours, remote), local) in ours.iter_mut().zip(&remotes).zip(&locals) {
            ours.round(async || drop(rig.rdma.read(remote, local.clone()).await.expect("the owner lives"))).await;
        }
    }
    report.print(Row::new("read", "verbs", 8).with("peer", "perftest").timed(&theirs));
    for (ours, writable) in ours.iter().zip(WRITABLE) {
        report.print(row("read", rig, 8, ours).with("writable", writable).against("perftest", &theirs));
    }
    check(rig, &remotes, &locals).await
}

async fn bandwidth(report: &Report, rig: &Rig, case: &str) -> Result<(), BoxError> {
    const BYTES: usize = 1 << 20;
    let (remotes, locals, batch) = plan(rig, &[BYTES; IN_FLIGHT], true, case == "write").await?;
    let (mut ours, mut theirs) = (Samples::default(), Samples::default());
    for _ in 0..ROUNDS {
        theirs.push(perftest(case, BYTES).await?);
        ours.round(async || drop(rig.rdma.run(&batch).await.expect("the owner lives"))).await;
    }
    report.print(Row::new(case, "verbs", BYTES).with("peer", "perftest").timed(&theirs));
    report.print(row(case, rig, BYTES, &ours.per(IN_FLIGHT)).with("writable", true).against("perftest", &theirs));
    check(rig, &remotes, &locals).await
}

pub async fn beside_perftest(report: &Report) -> Result<(), BoxError> {
    let rig = verbs_rig().await?;
    latency(report, &rig).await?;
    bandwidth(report, &rig, "read").await?;
    bandwidth(report, &rig, "write").await?;
    rig.proc.stop().await;
    Ok(())
}

/// Callgrind zeroes its counts at the first of these, and writes them out at the second.
#[inline(never)]
fn counting_begins() {
    allocations::begin();
}

#[inline(never)]
fn counting_ends() -> usize {
    allocations::end()
}

const COUNTED: [(&str, bool); 3] = [("read", true), ("read", false), ("write", true)];

fn counted_row(case: &str, (op, writable): (&str, bool), total: usize) -> Row {
    let row = Row::new(case, "verbs", TENSOR_BYTES).with("op", op).with("writable", writable).with("ops", TENSORS);
    row.with("per_batch", total / WARM_RUNS).with("per_op", total as f64 / (WARM_RUNS * TENSORS) as f64)
}

/// Counts the allocations of all this process's threads, over a batch whose ops each have their own memory.
pub async fn count_allocations(report: &Report) -> Result<(), BoxError> {
    let rig = verbs_rig().await?;
    for (op, writable) in COUNTED {
        let (remotes, locals, batch) = plan(&rig, &[TENSOR_BYTES; TENSORS], writable, op == "write").await?;
        rig.rdma.run(&batch).timeout(PATIENCE * 5).await?;
        counting_begins();
        for _ in 0..WARM_RUNS {
            rig.rdma.run(&batch).await?;
        }
        let total = counting_ends();
        report.print(counted_row("verbs_allocations", (op, writable), total));
        check(&rig, &remotes, &locals).await?;
    }
    rig.proc.stop().await;
    Ok(())
}

/// Runs the case above under callgrind, which counts user-space instructions: ours, the provider's, and any polling.
pub fn count_instructions(report: &Report) -> Result<(), BoxError> {
    let counts = env::temp_dir().join(format!("callgrind-{}", std::process::id()));
    let mut valgrind = Command::new("valgrind");
    valgrind.args(["--quiet", "--tool=callgrind", "--zero-before=*counting_begins*", "--dump-before=*counting_ends*"]);
    valgrind
        .arg(format!("--callgrind-out-file={}", counts.display()))
        .arg(env::current_exe()?)
        .arg("verbs_allocations");
    let output = valgrind.output().map_err(|error| format!("can't start valgrind ({error}); install it"))?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    for (dump, counted) in (1..).zip(COUNTED) {
        let path = counts.with_extension(dump.to_string());
        let total =
            fs::read_to_string(&path)?.lines().find_map(|line| line.strip_prefix("totals:")?.trim().parse().ok());
        report.print(counted_row("verbs_instructions", counted, total.ok_or("callgrind wrote no total")?));
        fs::remove_file(path)?;
    }
    Ok(fs::remove_file(counts)?)
}
