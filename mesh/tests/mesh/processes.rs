//! What ends with a proc, what signals do, and what a test's child runs.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use actix::prelude::*;
use actix_mesh::{
    BoxError, Cause, Place, Proc, ProcId, RemoteAddr, Spawnable, plugin::ProcExt, remote,
};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{self, SignalKind};

use crate::probe::*;

/// Each prints the id of a process that would stay for ever, and most try to get away.
const STAYERS: [&str; 4] = [
    "echo $$; exec sleep 1000",
    "trap '' TERM; echo $$; exec sleep 1000",
    "exec env -i setsid sh -c 'echo $$; exec sleep 1000'",
    "setsid sh -c 'echo $$; kill -STOP $$' &",
];

struct Engine(Place);

impl Actor for Engine {
    type Context = Context<Self>;
}

impl Spawnable for Engine {
    type Args = ();

    async fn build((): (), place: Place) -> Result<Self, BoxError> {
        Ok(Self(place))
    }
}

/// Gives the proc's process id, and then those of the processes that it has started.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Vec<u32>")]
struct StartStayers;

impl Handler<StartStayers> for Engine {
    type Result = Vec<u32>;

    fn handle(&mut self, _: StartStayers, _: &mut Context<Self>) -> Vec<u32> {
        let start = |script| {
            let shell = Command::new("sh")
                .args(["-c", script])
                .stdout(Stdio::piped())
                .spawn();
            let mut lines = BufReader::new(shell.unwrap().stdout.unwrap()).lines();
            lines.next().unwrap().unwrap().parse().unwrap()
        };
        [std::process::id()]
            .into_iter()
            .chain(STAYERS.map(start))
            .collect()
    }
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "ProcId")]
struct StartProc;

impl Handler<StartProc> for Engine {
    type Result = ResponseFuture<ProcId>;

    fn handle(&mut self, _: StartProc, _: &mut Context<Self>) -> Self::Result {
        let proc = self.0.proc().clone();
        Box::pin(async move { proc.spawn([("procs", 1)]).at_rank(0).await.unwrap() })
    }
}

remote!(Engine: StartStayers, StartProc);

async fn engine_on_child(proc: &Proc) -> RemoteAddr<Engine> {
    let procs = proc.spawn([("procs", 1)]).await.unwrap();
    procs
        .spawn::<Engine>("engine", &())
        .at_rank(0)
        .await
        .unwrap()
}

fn numbers(line: &str) -> Vec<u32> {
    line.split([' ', ',', '[', ']'])
        .filter_map(|number| number.parse().ok())
        .collect()
}

#[actix::test]
async fn what_a_proc_started_ends_with_it_and_nothing_else_does() {
    let proc = builder().actor::<Engine>().start().await.unwrap();
    let stopped = engine_on_child(&proc).await;
    let killed = engine_on_child(&proc).await;
    let of_stopped = stopped.send(StartStayers).await.unwrap();
    let of_killed = killed.send(StartStayers).await.unwrap();

    signal(of_killed[0], Signal::KILL);
    eventually(|| proc.stats().children == 1).await;
    eventually(|| of_killed.iter().copied().all(has_ended)).await;
    assert!(!of_stopped.iter().copied().any(has_ended));

    proc.stop().await;
    assert!(of_stopped.into_iter().all(has_ended));
}

#[actix::test]
async fn what_a_proc_started_ends_when_its_owner_is_killed_with_it() {
    if role().is_some() {
        let proc = builder().actor::<Engine>().start().await.unwrap();
        let engine = engine_on_child(&proc).await;
        println!("started {:?}", engine.send(StartStayers).await.unwrap());
        return proc.stopped().await;
    }

    for kills_both in [false, true] {
        let mut owner = rerun("owner").spawn().unwrap();
        let started = numbers(&line_after(&mut lines(&mut owner), "started ").await);
        if kills_both {
            suspend(owner.id().unwrap()).await;
            signal(started[0], Signal::KILL);
        }
        owner.kill().await.unwrap();
        eventually(|| started.iter().copied().all(has_ended)).await;
    }
}

#[actix::test]
async fn procs_stop_with_the_actor_that_started_them() {
    let proc = builder().actor::<Engine>().start().await.unwrap();
    let engine = engine_on_child(&proc).await;
    let grandchild = engine.send(StartProc).await.unwrap();
    proc.connect(grandchild.address()).await.unwrap();
    engine.stop().await;
    proc.ended(grandchild).await;
    proc.connect(engine.id().proc().address()).await.unwrap();

    let exported = proc.export("probe", Probe::default().start()).unwrap();
    let child = proc
        .spawn([("procs", 1)])
        .owned_by("probe")
        .at_rank(0)
        .await
        .unwrap();
    exported.stop().await;
    assert_eq!(proc.ended(child).await, Cause::ShutDown);
}

/// A service that handles SIGTERM itself, as actix-web does, and still needs its child while it
/// drains.
async fn be_a_service(handles_first: bool) {
    let described = builder().stop_on_signals().enter();
    let handle = || unix::signal(SignalKind::terminate()).unwrap();
    let early = handles_first.then(handle);
    let proc = described.start().await.unwrap();
    let mut terminate = early.unwrap_or_else(handle);

    let procs = proc.spawn([("procs", 2)]).await.unwrap();
    let probes = procs.spawn::<Probe>("probe", &None).await.unwrap();
    let places = probes.call(&Locate()).await.transpose().unwrap();
    println!("children {} {}", places.values()[0].2, places.values()[1].2);
    println!("alone {:?}", proc.ended(procs.values()[0]).await);

    terminate.recv().await;
    // Longer than a child that alone was signalled would last.
    let ended = tokio::time::timeout(
        std::time::Duration::from_secs(2),
        proc.ended(procs.values()[1]),
    );
    assert!(ended.await.is_err());

    probes.values()[1].send(Take()).await.unwrap();
    proc.stop().await;
    println!("drained");
}

#[actix::test]
async fn a_program_that_handles_signals_drains_with_its_children() {
    if let Some(order) = role() {
        return be_a_service(order == "early").await;
    }

    let drain = async |order| {
        let mut service = rerun(order).spawn().unwrap();
        let mut output = lines(&mut service);
        let children = numbers(&line_after(&mut output, "children ").await);
        signal(children[0], Signal::TERM);
        assert_eq!(line_after(&mut output, "alone ").await, "ShutDown");

        signal(service.id().unwrap(), Signal::TERM);
        signal(children[1], Signal::TERM);
        line_after(&mut output, "drained").await;
        assert!(service.wait().await.unwrap().success());
    };
    tokio::join!(drain("early"), drain("late"));
}

#[actix::test]
async fn a_renamed_test_program_reruns_only_its_test() {
    if role().is_some() {
        let proc = builder().start().await.unwrap();
        let probe = proc.spawn([("procs", 1)]).await.unwrap();
        let probe = probe
            .spawn::<Probe>("probe", &None)
            .at_rank(0)
            .await
            .unwrap();
        let child = probe.send(Locate()).await.unwrap().2;
        return println!(
            "runs {:?}",
            std::fs::read_to_string(format!("/proc/{child}/cmdline")).unwrap()
        );
    }

    let program = std::env::current_exe().unwrap();
    let folder = tempfile::tempdir_in(program.parent().unwrap()).unwrap();
    let renamed = folder.path().join("renamed");
    std::fs::hard_link(program, &renamed).unwrap();

    let mut command = tokio::process::Command::new(renamed);
    command
        .args(["a_renamed_test_program", "--nocapture", "--quiet"])
        .env("TEST_ROLE", "owner");
    let mut owner = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut output = lines(&mut owner);
    assert!(
        line_after(&mut output, "runs ")
            .await
            .contains("reruns_only_its_test\\0--exact")
    );
    assert!(owner.wait().await.unwrap().success());
}

#[test]
fn a_proc_from_a_thread_that_is_no_test_runs_no_tests() {
    for thread in [
        std::thread::Builder::new(),
        std::thread::Builder::new().name("pool".into()),
    ] {
        let spawn = async {
            let proc = builder().start().await.unwrap();
            proc.spawn([("procs", 1)]).await.unwrap_err().to_string()
        };
        let error = thread
            .spawn(|| System::new().block_on(spawn))
            .unwrap()
            .join()
            .unwrap();
        assert!(
            error.contains("start the proc on the test's own thread"),
            "{error}"
        );
    }
}

#[actix::test]
async fn only_a_launcher_may_trace_its_ranks_and_never_a_shell() {
    if role().is_some() {
        let (proc, _) = builder().join().await.unwrap();
        return println!("names {} {}", proc.launcher_pid(), std::process::id());
    }

    let folder = tempfile::tempdir().unwrap();
    for (parent, is_launcher) in [("bash", false), ("mpirun", true)] {
        let program = folder.path().join(parent);
        std::os::unix::fs::symlink("/bin/sh", &program).unwrap();
        let rank = rerun("rank");
        let rank = rank.as_std();
        // The rank is behind a wrapper script, and neither shell hands its process over.
        let script =
            r#"OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 sh -c '"$@"; true' - "$@"; true"#;
        let mut parent = tokio::process::Command::new(program)
            .args(["-c", script, "-"])
            .arg(rank.get_program())
            .args(rank.get_args())
            .env("TEST_ROLE", "rank")
            .env("ACTIX_MESH_RENDEZVOUS", private_address().to_string())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();

        let mut output = lines(&mut parent);
        let named = numbers(&line_after(&mut output, "names ").await);
        assert_eq!(
            named[0],
            if is_launcher {
                parent.id().unwrap()
            } else {
                named[1]
            }
        );

        parent.wait().await.unwrap();
    }
}

#[actix::test]
async fn spawns_that_are_given_up_leave_no_zombie() {
    if role().is_none() {
        return assert!(rerun("owner").output().await.unwrap().status.success());
    }

    let proc = builder().start().await.unwrap();
    for _ in 0..100 {
        let patience = std::time::Duration::from_micros(fastrand::u64(..20_000));
        let _ = tokio::time::timeout(patience, proc.spawn([("procs", 4)])).await;
    }
    proc.stop().await;

    let has_children = |thread: std::fs::DirEntry| {
        std::fs::read(thread.path().join("children")).is_ok_and(|children| !children.is_empty())
    };
    eventually(|| {
        !std::fs::read_dir("/proc/self/task")
            .unwrap()
            .flatten()
            .any(has_children)
    })
    .await;
}
