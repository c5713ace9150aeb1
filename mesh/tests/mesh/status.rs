//! A mesh's status, and the warnings of deaths.

use std::{process::Stdio, time::Duration};

use actix_mesh::{
    Cause, Error, Proc, Rejection,
    status::{LocalProc, ProcState},
};
use rustix::process::Signal;

use crate::probe::*;

#[actix::test]
async fn a_status_has_queue_depths_and_leaves_no_link() {
    let server = builder().start().await.unwrap();
    let asker = builder().start().await.unwrap();
    let (probe, mut gate) = probe_on(&server, "probe", &server).await;

    let _parked = actix::spawn(probe.send(Park()));
    gate.hold(&probe).await;
    for number in 0..7 {
        probe.do_send(Record(number));
    }

    let procs = asker.status_of(server.id().address()).await.unwrap();
    let [only] = &procs[..] else {
        panic!("{procs:?}");
    };
    let actor = only.actors.iter().find(|actor| actor.name == "probe");
    assert_eq!(actor.map(|one| (one.waiting, one.running)), Some((7, 1)));
    assert_eq!((only.id, only.pid), (server.id(), Some(std::process::id())));
    assert_eq!(server.stats().links + asker.stats().links, 0);
}

#[actix::test]
async fn a_job_with_a_random_secret_is_found_by_its_process() {
    if role().is_some() {
        let proc = Proc::builder().actor::<Probe>().start().await.unwrap();
        proc.spawn([("gpus", 3)]).await.unwrap();
        println!("at {}", proc.id().address());
        return proc.stopped().await;
    }

    let mut job = rerun("job").spawn().unwrap();
    let address = line_after(&mut lines(&mut job), "at ").await;
    let pid = job.id().unwrap();

    // The address alone lets nobody in.
    let stranger = Proc::builder().start().await.unwrap();
    let refusal = stranger.status_of(&address).await.unwrap_err();
    let is_refused =
        matches!(&refusal, Error::Rejected { reason, .. } if *reason == Rejection::WrongSecret);
    assert!(is_refused, "{refusal}");

    let found = LocalProc::of_process(pid).unwrap().remove(0);
    assert_eq!(found.id().address().to_string(), address);
    assert!(format!("{found:?}").contains("Secret(..)"));
    let asker = Proc::builder().client_of_local(&found);
    let asker = asker.start().await.unwrap();
    let ask = || asker.status_of(&address).timeout(Duration::from_secs(100));

    let procs = ask().await.unwrap();
    let places = Vec::from_iter(procs.iter().map(|proc| proc.coordinates.to_string()));
    assert_eq!(places, ["", "gpus=0", "gpus=1", "gpus=2"]);
    assert!(procs[1..].iter().all(|one| one.owner == Some(found.id())));

    let pids = Vec::from_iter(procs.iter().map(|proc| proc.pid.unwrap()));
    let listed = LocalProc::all();
    let is_spawned = |pid| {
        listed
            .iter()
            .find(|one| one.pid() == pid)
            .unwrap()
            .is_spawned()
    };
    assert!(!is_spawned(pids[0]) && is_spawned(pids[1]));

    suspend(pids[1]).await;
    signal(pids[2], Signal::KILL);
    let killed = ProcState::Ended(Cause::Killed(9));
    let procs = loop {
        let procs = ask().await.unwrap();
        if procs.iter().any(|proc| proc.state == killed) {
            break procs;
        }
    };

    let state = |pid| &procs.iter().find(|one| one.pid == Some(pid)).unwrap().state;
    assert_eq!(procs.len(), 4);
    assert_eq!(state(pids[1]), &ProcState::Suspended);
    assert_eq!(state(pids[2]), &killed);
    assert_eq!(state(pids[3]), &ProcState::Up);
}

#[actix::test]
async fn a_death_is_one_warning_and_a_stop_is_none() {
    if role().is_some() {
        let logs = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
        logs.with_writer(std::io::stderr).init();

        let proc = builder().start().await.unwrap();
        let procs = proc.spawn([("gpus", 4)]).await.unwrap();
        let probes = procs.spawn::<Probe>("probe", &None).await.unwrap();
        let at = |rank: usize| probes.values()[rank].clone();

        // Every child has a link with every other.
        let relayed = probes.call(&Relay(probes.clone(), 0)).await;
        assert_eq!(relayed.transpose().unwrap().values(), [true; 4]);

        procs.slice("gpus", 0).unwrap().stop().await;
        signal(at(1).send(Locate()).await.unwrap().2, Signal::KILL);
        at(2).do_send(Exit(0));
        for rank in [1, 2] {
            proc.ended(procs.values()[rank]).await;
            assert!(!at(3).send(Relay(probes.clone(), 1)).await.unwrap());
        }
        return proc.stop().await;
    }

    let ended = rerun("job").stderr(Stdio::piped()).output().await.unwrap();
    let logs = String::from_utf8(ended.stderr).unwrap();
    assert!(ended.status.success(), "{logs}");

    let count = |parts: &[&str]| {
        let has_all = |line: &&str| parts.iter().all(|part| line.contains(part));
        logs.lines().filter(has_all).count()
    };
    assert_eq!(count(&["a proc has died"]), 2, "{logs}");
    assert_eq!(
        count(&["WARN", "gpus=1", "killed by signal 9"]),
        1,
        "{logs}"
    );
    assert_eq!(
        count(&["WARN", "gpus=2", "exited with status 0"]),
        1,
        "{logs}"
    );
}
