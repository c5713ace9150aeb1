//! Procs that a controller has other hosts spawn. The hosts are a launcher's ranks on loopback.

use std::{fs, process::Stdio, time::Duration};

use actix_mesh::{ActorMesh, Cause, Error, Fault, Proc, ProcId, ProcMesh, Shape, ValueMesh};
use rustix::process::Signal;
use tokio::process::Child;

use crate::probe::*;

/// What the ranks do: they only serve.
async fn be_a_host() {
    let (proc, _) = builder().join().await.unwrap();
    println!("host {}", proc.id());
    proc.stopped().await;
}

struct Hosts {
    ids: Vec<ProcId>,
    processes: Vec<Child>,
    _outputs: Vec<Lines>,
}

impl Hosts {
    async fn launch(count: usize) -> Self {
        let rendezvous = private_address().to_string();
        let start = |rank: usize| {
            let mut command = rerun("host");
            command
                .env("ACTIX_MESH_RENDEZVOUS", &rendezvous)
                .env("HOST_NAME", format!("host {rank}"))
                .env("RANK", rank.to_string())
                .env("WORLD_SIZE", count.to_string())
                .envs([("LOCAL_RANK", "0"), ("TORCHELASTIC_RUN_ID", "job")]);
            command.spawn().unwrap()
        };

        let mut processes: Vec<_> = (0..count).map(start).collect();
        let mut outputs: Vec<_> = processes.iter_mut().map(lines).collect();
        let mut ids = Vec::new();
        for output in &mut outputs {
            ids.push(line_after(output, "host ").await.parse().unwrap());
        }

        Self {
            ids,
            processes,
            _outputs: outputs,
        }
    }

    fn pid(&self, host: usize) -> u32 {
        self.processes[host].id().unwrap()
    }
}

/// The shape that `join` gives them.
fn mesh_of(proc: &Proc, ids: &[ProcId]) -> ProcMesh {
    let shape = Shape::new([("hosts", ids.len()), ("gpus", 1)]).unwrap();
    ProcMesh::new(proc, ValueMesh::new(shape, ids.to_vec()).unwrap())
}

/// Starts a probe on each proc, and gives their process ids too.
async fn probes_on(procs: &ProcMesh) -> (ActorMesh<Probe>, Vec<u32>) {
    let probes = procs.spawn::<Probe>("probe", &None).await.unwrap();
    let places = probes.call(&Locate()).await.transpose().unwrap();
    let pids = places.values().iter().map(|(_, _, pid)| *pid).collect();
    (probes, pids)
}

async fn variable(probes: &ActorMesh<Probe>, name: &str) -> Vec<String> {
    let values = probes.call(&Variable(name.into())).await.transpose();
    let values = values.unwrap().into_values().into_iter();
    values.map(Option::unwrap_or_default).collect()
}

fn children_of(process: u32) -> usize {
    let tasks = fs::read_dir(format!("/proc/{process}/task")).unwrap();
    let lists = tasks.flatten().map(|task| task.path().join("children"));
    let lists = lists.filter_map(|path| fs::read_to_string(path).ok());
    lists.map(|list| list.split_whitespace().count()).sum()
}

fn bytes_written_by(process: u32) -> usize {
    let counts = fs::read_to_string(format!("/proc/{process}/io")).unwrap();
    let count = counts.lines().find_map(|line| line.strip_prefix("wchar: "));
    count.unwrap().parse().unwrap()
}

#[actix::test]
async fn procs_on_hosts_are_as_the_controllers_own() {
    if role().is_some() {
        return be_a_host().await;
    }

    let proc = builder().start().await.unwrap();
    let launched = Hosts::launch(2).await;
    let hosts = mesh_of(&proc, &launched.ids);
    let spawn = || {
        let spawn = proc.spawn([("gpus", 2)]).on(&hosts);
        spawn.env_with(|point| [("NAME", point.to_string())])
    };

    let mut procs = spawn().await.unwrap();
    let (probes, pids) = probes_on(&procs).await;
    assert_eq!(procs.shape().to_string(), "hosts=2, gpus=2");
    assert_eq!(
        variable(&probes, "HOST_NAME").await,
        ["host 0", "host 0", "host 1", "host 1"]
    );
    assert_eq!(variable(&probes, "NAME").await[2], "hosts=1, gpus=0");
    for name in ["RANK", "WORLD_SIZE", "LOCAL_RANK", "TORCHELASTIC_RUN_ID"] {
        assert_eq!(variable(&probes, name).await, [""; 4]);
    }

    let places = probes.call(&Locate()).await.transpose().unwrap();
    let gpus = Vec::from_iter(places.values().iter().map(|(_, gpu, _)| gpu.unwrap()));
    assert_eq!(gpus, [0, 1, 0, 1]);

    let command_line = fs::read_to_string(format!("/proc/{}/cmdline", pids[3])).unwrap();
    let environment = fs::read_to_string(format!("/proc/{}/environ", pids[3])).unwrap();
    assert!(!command_line.contains(SECRET) && !environment.contains(SECRET));

    // The controller learns how each ended.
    let failed = probes.values()[2].send(Exit(7)).await.unwrap_err();
    assert_eq!(*failed.fault(), Fault::Ended(Cause::Exited(7)));
    signal(pids[3], Signal::KILL);
    assert_eq!(proc.ended(procs.values()[3]).await, Cause::Killed(9));

    // One replacement is on its rank's host, and one on the other.
    let moved = spawn().at_rank_on(3, launched.ids[0]).await.unwrap();
    procs.replace(3, moved).unwrap();
    procs.replace(2, spawn().at_rank(2).await.unwrap()).unwrap();
    let (probes, pids) = probes_on(&procs.slice("hosts", 1).unwrap()).await;
    assert_eq!(variable(&probes, "HOST_NAME").await, ["host 1", "host 0"]);
    assert_eq!(variable(&probes, "NAME").await[1], "hosts=1, gpus=1");

    // A host's stop is its procs' death, and the controller's leaves nothing on the other.
    hosts.slice("hosts", 1).unwrap().stop().await;
    let evicted = Cause::Unreachable(format!("its host {} has shut down", launched.ids[1]));
    assert_eq!(proc.ended(procs.values()[2]).await, evicted);
    assert!(has_ended(pids[0]) && !has_ended(pids[1]));
    proc.stop().await;
    assert_eq!(children_of(launched.pid(0)), 0);
}

#[actix::test]
async fn a_job_goes_on_without_a_dead_host() {
    if role().is_some() {
        return be_a_host().await;
    }

    let proc = builder().start().await.unwrap();
    let launched = Hosts::launch(2).await;
    let hosts = mesh_of(&proc, &launched.ids);
    let procs = proc.spawn([("gpus", 1)]).on(&hosts).await.unwrap();
    let (probes, pids) = probes_on(&procs).await;

    signal(launched.pid(1), Signal::KILL);
    let cause = proc.ended(procs.values()[1]).await.to_string();
    assert!(
        cause.contains(&format!("its host {} is gone", launched.ids[1])),
        "{cause}"
    );
    eventually(|| has_ended(pids[1])).await;

    let failed = proc.spawn([("gpus", 2)]).on(&hosts).await.unwrap_err();
    assert!(matches!(failed, Error::HostGone { host, rank: 2.., .. } if host == launched.ids[1]));

    // A proc whose actor has ended stops, so what is left is the first proc and its warden.
    let spawn = proc.spawn([("gpus", 1)]).on(&hosts).owned_by("owner");
    let orphan = spawn.at_rank(0).await.unwrap();
    assert_eq!(proc.ended(orphan).await, Cause::ShutDown);
    eventually(|| children_of(launched.pid(0)) == 2).await;
    assert_eq!(probes.values()[0].send(Take()).await, Ok(vec![]));
}

#[actix::test]
async fn procs_end_with_their_silent_host_and_when_they_hang_themselves() {
    if role().is_some() {
        let builder = builder().stop_timeout(Duration::from_millis(100));
        let (proc, _) = builder.join().await.unwrap();
        println!("host {}", proc.id());
        return proc.stopped().await;
    }

    let quick = builder().liveness(Duration::from_secs(3));
    let proc = quick.start().await.unwrap();
    let launched = Hosts::launch(2).await;
    let hosts = mesh_of(&proc, &launched.ids);
    let procs = proc.spawn([("gpus", 1)]).on(&hosts).await.unwrap();
    let (_, pids) = probes_on(&procs).await;

    suspend(pids[0]).await;
    suspend(launched.pid(1)).await;
    let spawn = proc.spawn([("gpus", 1)]).on(&hosts).at_rank(1);
    let (causes, failed) = tokio::join!(procs.stop(), spawn);

    assert_eq!(causes.values()[0], Cause::Killed(9));
    assert!(causes.values()[1].to_string().contains("its host"));
    assert!(matches!(failed, Err(Error::HostGone { host, .. }) if host == launched.ids[1]));
    assert!(has_ended(pids[0]));
    eventually(|| has_ended(pids[1])).await;

    // The request that it finds when it wakes leaves nothing behind.
    signal(launched.pid(1), Signal::CONT);
    eventually(|| children_of(launched.pid(1)) == 0).await;
}

#[actix::test]
async fn a_controller_gets_the_output_and_takes_its_procs_along() {
    const LINES: usize = 200;
    let line = "x".repeat(50_000);

    match role().as_deref() {
        None => {}
        Some("host") => return be_a_host().await,
        Some(host) => {
            let proc = builder().start().await.unwrap();
            let hosts = mesh_of(&proc, &[host.parse().unwrap()]);
            let procs = proc.spawn([("gpus", 2)]).on(&hosts).await.unwrap();
            let (probes, pids) = probes_on(&procs).await;

            println!("pids {} {}", pids[0], pids[1]);
            for number in 0..LINES {
                let say = Say(format!("{number} {line}"));
                probes.values()[1].send(say).await.unwrap();
            }
            return proc.stopped().await;
        }
    }

    let launched = Hosts::launch(1).await;
    let mut controller = rerun(&launched.ids[0].to_string());
    let mut controller = controller.stdin(Stdio::null()).spawn().unwrap();
    let mut output = lines(&mut controller);
    let pids = line_after(&mut output, "pids ").await;
    let pids = Vec::from_iter(pids.split(' ').map(|pid| pid.parse::<u32>().unwrap()));

    for number in 0..LINES {
        let said = line_after(&mut output, "[hosts=0, gpus=1] ").await;
        assert!(said == format!("{number} {line}"));

        // Nothing on the way lets the proc get far ahead of its reader.
        assert!(bytes_written_by(pids[1]) < number * line.len() + (1 << 20));
    }

    // Only its host can end a proc that is suspended.
    suspend(pids[0]).await;
    controller.kill().await.unwrap();
    eventually(|| children_of(launched.pid(0)) == 0).await;
    assert!(pids.into_iter().all(has_ended));
}

#[actix::test]
async fn what_can_not_be_spawned_is_named() {
    let proc = builder().start().await.unwrap();
    let server = builder().start().await.unwrap();
    let failure = async |spawn: actix_mesh::SpawnProcs| spawn.await.unwrap_err().to_string();

    let text = failure(
        proc.spawn([("gpus", 1)])
            .on(&mesh_of(&proc, &[server.id()])),
    )
    .await;
    assert!(
        text.contains(&format!("{} is no host", server.id())),
        "{text}"
    );

    let hosts = proc.spawn([("gpus", 2)]).await.unwrap();
    let text = failure(proc.spawn([("gpus", 2)]).on(&hosts)).await;
    assert!(text.contains("slice(\"gpus\", 0)"), "{text}");

    let bad = proc.spawn([("procs", 1)]).on(&hosts);
    let bad = bad.env_with(|point| [("NAME", ["fine", "\0"][point.rank()])]);
    let text = failure(bad).await;
    let expected = format!("proc 1 didn't start: on the host {}", hosts.values()[1]);
    assert!(text.starts_with(&expected), "{text}");

    // With no `gpus` of its own, a proc has its host's GPU, whatever a slice calls that.
    let second = hosts.slice("gpus", 1).unwrap();
    let procs = proc.spawn([("procs", 1)]).on(&second).await.unwrap();
    let (probes, _) = probes_on(&procs).await;
    assert_eq!(procs.shape().to_string(), "gpus=1, procs=1");
    assert_eq!(probes.values()[0].send(Locate()).await.unwrap().1, Some(1));
}
