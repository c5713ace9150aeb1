//! Verbs beside perftest, and what each op of a warm batch costs the processor. In the guest:
//!
//!     integration/softroce/with-softroce env ACTIX_RDMA_DEVICES=rxe0 ACTIX_TEST_OWNER_DEVICES=rxe1 \
//!         target/release/bench verbs verbs_allocations verbs_instructions

use std::{
    env, fs,
    net::TcpListener,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use actix_mesh::BoxError;
use actix_mesh_integration::{
    data::Kind,
    process::{PATIENCE, eventually},
    rig::{OWNER_DEVICES, Rig, Setup},
};
use actix_rdma::{Batch, Handle, Region, Transport};
use futures_util::FutureExt;

use crate::{
    allocations,
    report::{ROUNDS, Report, Row, Samples},
    transfers::{check, rig, row},
};

/// The 1 MiB ops in flight, for us and for perftest.
const IN_FLIGHT: usize = 32;
const TENSOR_BYTES: usize = 256;

async fn verbs_rig() -> Result<Rig, BoxError> {
    if !actix_rdma::ibverbs_supported() {
        return Err(
            "this case needs an RDMA device; integration/softroce/with-softroce gives it one"
                .into(),
        );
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
        if write {
            batch.write(remote, local)
        } else {
            batch.read(remote, local)
        }?;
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
    let gid = port
        .default_gid()
        .filter(|_| port.lid.is_none())
        .map(|gid| format!("--gid-index={}", gid.index));
    let mut command = Command::new(program);
    command
        .args(["-F", "-d", &port.device, "-i", &port.port.to_string()])
        .args(gid)
        .args(arguments);
    Ok(command)
}

/// Connecting to find out would use up a perftest server's one connection.
fn is_listening(port: u16) -> bool {
    let listens = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        matches!(fields[..], [_, local, _, "0A", ..] if local.ends_with(&format!(":{port:04X}")))
    };
    ["/proc/net/tcp", "/proc/net/tcp6"]
        .iter()
        .flat_map(fs::read_to_string)
        .any(|table| table.lines().any(listens))
}

/// One run of perftest: the time of each op.
async fn perftest(case: &str, bytes: usize) -> Result<Duration, BoxError> {
    let (is_latency, port) = (
        bytes == 8,
        TcpListener::bind("127.0.0.1:0")?.local_addr()?.port(),
    );
    let program = format!("ib_{case}_{}", if is_latency { "lat" } else { "bw" });
    let amount = if is_latency {
        "--iters=200".to_owned()
    } else {
        format!("--iters={0} --tx-depth={0}", IN_FLIGHT)
    };
    let arguments: Vec<_> = format!("--size={bytes} --port={port} {amount}")
        .split(' ')
        .map(str::to_owned)
        .collect();
    let mut client = perftest_on(&program, "ACTIX_RDMA_DEVICES", &arguments)?;
    let server = perftest_on(&program, OWNER_DEVICES, &arguments)?
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn();
    let mut server =
        server.map_err(|error| format!("can't start {program} ({error}); install perftest"))?;
    eventually("perftest listened", async || {
        // Listing sockets without a pause would take one of the guest's two processors.
        tokio::time::sleep(Duration::from_millis(100)).await;
        is_listening(port) || !matches!(server.try_wait(), Ok(None))
    })
    .await;
    let output = client.arg("127.0.0.1").output();
    server.kill().and_then(|()| server.wait())?;
    let output = output?;
    let text = String::from_utf8_lossy(&output.stdout);
    let mut figures = text.lines().map(|line| {
        line.split_whitespace()
            .map_while(|word| word.parse().ok())
            .collect::<Vec<f64>>()
    });
    match figures.rfind(|figures| figures.len() > 4).as_deref() {
        Some([_, _, _, _, typical_us, ..]) if is_latency => {
            Ok(Duration::from_secs_f64(typical_us / 1e6))
        }
        Some([_, _, _, mib_per_s, ..]) => Ok(Duration::from_secs_f64(
            bytes as f64 / (mib_per_s * 1024.0 * 1024.0),
        )),
        _ => Err(format!(
            "{program} failed: {}",
            String::from_utf8_lossy(&output.stderr)
        )
        .into()),
    }
}

/// perftest's write latency is half a ping-pong, which no completion of ours compares with, so only reads are timed.
async fn latency(report: &Report, rig: &Rig) -> Result<(), BoxError> {
    const WRITABLE: [bool; 2] = [true, false];
    let remotes = [
        rig.expose(8, 1, WRITABLE[0]).await,
        rig.expose(8, 2, WRITABLE[1]).await,
    ];
    let (locals, mut ours, mut theirs) = (
        [rig.local(8, 0), rig.local(8, 0)],
        <[Samples; 2]>::default(),
        Samples::default(),
    );
    for _ in 0..ROUNDS {
        theirs.push(perftest("read", 8).await?);
        for ((ours, remote), local) in ours.iter_mut().zip(&remotes).zip(&locals) {
            ours.round(async || {
                drop(
                    rig.rdma
                        .read(remote, local.clone())
                        .await
                        .expect("the owner lives"),
                )
            })
            .await;
        }
    }
    report.print(
        Row::new("read", "verbs", 8)
            .with("peer", "perftest")
            .timed(&theirs),
    );
    for (ours, writable) in ours.iter().zip(WRITABLE) {
        report.print(
            row("read", rig, 8, ours)
                .with("writable", writable)
                .against("perftest", &theirs),
        );
    }
    check(rig, &remotes, &locals).await
}

async fn bandwidth(report: &Report, rig: &Rig, case: &str) -> Result<(), BoxError> {
    const BYTES: usize = 1 << 20;
    let (remotes, locals, batch) = plan(rig, &[BYTES; IN_FLIGHT], true, case == "write").await?;
    let (mut ours, mut theirs) = (Samples::default(), Samples::default());
    for _ in 0..ROUNDS {
        theirs.push(perftest(case, BYTES).await?);
        ours.round(async || drop(rig.rdma.run(&batch).await.expect("the owner lives")))
            .await;
    }
    report.print(
        Row::new(case, "verbs", BYTES)
            .with("peer", "perftest")
            .timed(&theirs),
    );
    report.print(
        row(case, rig, BYTES, &ours.per(IN_FLIGHT))
            .with("writable", true)
            .against("perftest", &theirs),
    );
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

/// Prints what a warm batch of one op costs, and what each further op adds. Each op has its own memory at both ends.
/// The first warm run lays the batch out, and later ones reuse that.
async fn print_costs(
    report: &Report,
    case: &str,
    ops: usize,
    count: impl AsyncFn(&Rig, &Batch) -> Result<usize, BoxError>,
) -> Result<(), BoxError> {
    let rig = verbs_rig().await?;
    for (op, writable) in [("read", true), ("read", false), ("write", true)] {
        let mut totals = Vec::new();
        for ops in [1, ops] {
            let (remotes, locals, batch) =
                plan(&rig, &vec![TENSOR_BYTES; ops], writable, op == "write").await?;
            rig.rdma.run(&batch).timeout(PATIENCE).await?;
            totals.push([count(&rig, &batch).await?, count(&rig, &batch).await?]);
            check(&rig, &remotes, &locals).await?;
        }
        let per_op = |run: usize| {
            ((totals[1][run] as f64 - totals[0][run] as f64) / (ops - 1) as f64 * 100.0).round()
                / 100.0
        };
        let row = Row::new(case, "verbs", TENSOR_BYTES)
            .with("op", op)
            .with("writable", writable)
            .with("ops", ops);
        let row = row
            .with("batch_of_one", totals[0][1])
            .with("per_batch", totals[1][1]);
        report.print(
            row.with("per_op", per_op(1))
                .with("per_op_laying_out", per_op(0)),
        );
    }
    rig.proc.stop().await;
    Ok(())
}

/// Counts the allocations of all this process's threads. Each time that a run sleeps, its waking takes one more.
pub async fn count_allocations(report: &Report) -> Result<(), BoxError> {
    print_costs(report, "verbs_allocations", 2048, async |rig, batch| {
        allocations::begin();
        rig.rdma.run(batch).await?;
        Ok(allocations::end())
    })
    .await
}

/// Counts user-space instructions: ours and the provider's. Counting is so slow that the device is hardly waited for.
pub fn count_instructions(report: &Report) -> Result<(), BoxError> {
    let counting = || {
        print_costs(report, "verbs_instructions", 65, async |rig, batch| {
            for _ in 0..ROUNDS {
                let (mut running, mut ended) = (None, None);
                let total = steps::count(|| {
                    ended = running.insert(rig.rdma.run(batch).start()).now_or_never()
                })?;
                // Only a run that ended at once has taken all its steps on this thread.
                match (ended, running) {
                    (Some(ended), _) => return Ok(ended.map(|_| total)?),
                    (None, Some(running)) => drop(running.await?),
                    (None, None) => unreachable!("it was started"),
                }
            }
            Err("the device was too slow for any run to end without sleeping".into())
        })
    };
    thread::scope(|scope| {
        scope
            .spawn(|| actix::System::new().block_on(counting()))
            .join()
            .expect("it didn't panic")
    })
}

/// An emulated processor has no performance counters, but it does trap after each instruction if asked to.
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod steps {
    use std::{
        arch::asm,
        io,
        sync::atomic::{AtomicUsize, Ordering::Relaxed},
    };

    const TRAP_FLAG: i32 = 0x100;
    static STEPS: AtomicUsize = AtomicUsize::new(0);

    extern "C" fn on_trap(_: libc::c_int) {
        STEPS.fetch_add(1, Relaxed);
    }

    /// The instructions that `work` takes on this thread. Each repeat of a string instruction counts.
    pub fn count(work: impl FnOnce()) -> io::Result<usize> {
        // SAFETY: the handler touches one atomic.
        if unsafe { libc::signal(libc::SIGTRAP, on_trap as *const () as libc::sighandler_t) }
            == libc::SIG_ERR
        {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the flag only raises the signal that is handled above, and the stack is left as it was.
        unsafe { asm!("pushfq", "or qword ptr [rsp], {}", "popfq", const TRAP_FLAG) };
        work();
        // SAFETY: as above.
        unsafe { asm!("pushfq", "and qword ptr [rsp], {}", "popfq", const !TRAP_FLAG) };
        Ok(STEPS.swap(0, Relaxed))
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod steps {
    pub fn count(_: impl FnOnce()) -> std::io::Result<usize> {
        Err(std::io::Error::other(
            "instructions are counted on x86-64 only",
        ))
    }
}
