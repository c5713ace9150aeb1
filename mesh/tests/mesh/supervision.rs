//! How actors and procs end, and who hears of it.

use std::time::Duration;

use actix::prelude::*;
use actix_mesh::{Cause, Ended, Fault};
use futures_util::future::join_all;
use rustix::process::Signal;
use tokio::sync::mpsc;

use crate::probe::*;

struct Watcher(mpsc::UnboundedSender<Ended>);

impl Actor for Watcher {
    type Context = Context<Self>;
}

impl Handler<Ended> for Watcher {
    type Result = ();

    fn handle(&mut self, ended: Ended, _: &mut Context<Self>) {
        self.0.send(ended).unwrap();
    }
}

fn is_panic(cause: &Cause, message: &str) -> bool {
    let Cause::Panicked(panic) = cause else {
        return false;
    };
    panic.message == message && panic.location.contains("probe.rs:")
}

#[actix::test]
async fn a_panic_fails_the_queue_and_spares_other_actors() {
    for (client, server) in pairs().await {
        let (doomed, mut gate) = probe_on(&server, "doomed", &client).await;
        let (other, _) = probe_on(&server, "other", &client).await;
        gate.hold(&doomed).await;
        let exploding = doomed.send(Explode());
        let queued = [(); 10].map(|()| doomed.send(Take()));
        drop(gate);
        let error = exploding.await.unwrap_err();
        assert!(matches!(error.fault(), Fault::Panicked(_)) && !error.is_undelivered());

        for error in join_all(queued).await.into_iter().map(Result::unwrap_err) {
            assert!(
                matches!(error.fault(), Fault::Ended(cause) if is_panic(cause, "the flux ran out")),
                "{error}"
            );
            assert!(error.is_undelivered() && error.actor() == doomed.id());
        }

        // A future of its own has none of the actor's state, so the actor lives on.
        assert!(
            other
                .send(ExplodeLater())
                .await
                .unwrap_err()
                .to_string()
                .contains("the flux ran out later")
        );

        other.send(ExplodeInTimer()).await.unwrap();
        assert!(is_panic(&other.ended().await, "the timer ran out"));
    }
}

#[actix::test]
async fn watchers_get_the_cause() {
    let proc = builder().start().await.unwrap();
    let procs = proc.spawn([("procs", 4)]).await.unwrap();
    let probes = procs.spawn::<Probe>("probe", &None).await.unwrap();
    let (tell, mut told) = mpsc::unbounded_channel();
    let watcher = Watcher(tell).start().recipient();
    for probe in probes.values() {
        probe.watch(watcher.clone());
    }
    let [stopping, panicking, exiting, killed] = probes.values() else {
        unreachable!()
    };
    let mut next = async |probe: &actix_mesh::RemoteAddr<Probe>| {
        let ended = told.recv().await.unwrap();
        assert_eq!(ended.proc, probe.id().proc());

        ended.cause
    };

    stopping.do_send(Quit());
    assert_eq!(next(stopping).await, Cause::Stopped);

    panicking.do_send(Explode());
    assert!(is_panic(&next(panicking).await, "the flux ran out"));

    // On a machine so loaded that a status takes long to come, the verdict doesn't wait for it.
    exiting.do_send(Exit(7));
    assert!(matches!(
        next(exiting).await,
        Cause::Exited(7) | Cause::Unreachable(_)
    ));

    signal(killed.send(Locate()).await.unwrap().2, Signal::KILL);
    assert!(matches!(
        next(killed).await,
        Cause::Killed(9) | Cause::Unreachable(_)
    ));

    proc.watch(stopping.id().proc(), watcher);
    procs.slice("procs", 0).unwrap().stop().await;
    assert_eq!(next(stopping).await, Cause::ShutDown);
}

#[actix::test]
async fn restarts_keep_the_address_up_to_their_limit() {
    let proc = builder().start().await.unwrap();
    let probe = proc
        .spawn([("procs", 1)])
        .await
        .unwrap()
        .spawn::<Probe>("probe", &None)
        .restarts(2)
        .at_rank(0)
        .await
        .unwrap();
    for round in 0..2 {
        probe.do_send(Record(100));
        let exploding = probe.send(Explode());
        probe.do_send(Record(round));
        assert!(exploding.await.is_err());
        assert_eq!(probe.send(Take()).await, Ok(vec![round]));
    }
    probe.do_send(Explode());
    assert!(is_panic(&probe.ended().await, "the flux ran out"));
}

#[actix::test]
async fn a_supervised_actor_stays_exported() {
    let proc = builder().start().await.unwrap();
    let probe = proc
        .export("probe", Supervisor::start(|_| Probe::default()))
        .unwrap();
    probe.do_send(Quit());
    probe.do_send(Record(1));
    assert!(probe.send(Explode()).await.is_err());
    assert_eq!(probe.send(Take()).await, Ok(vec![1]));
    assert_eq!(probe.stop().await, Cause::Stopped);
}

#[actix::test]
async fn a_shutdown_drains_both_ways() {
    let described = builder().stop_timeout(Duration::from_secs(60));
    let leaving = described.clone().start().await.unwrap();
    let staying = described.start().await.unwrap();
    let (outgoing, _) = probe_on(&staying, "probe", &leaving).await;
    let (incoming, mut gate) = probe_on(&leaving, "probe", &staying).await;
    gate.hold(&incoming).await;
    let queued = [1, 2, 3].map(|number| incoming.send(Record(number)));
    staying
        .lookup::<Probe>(leaving.id(), "probe")
        .await
        .unwrap();
    for number in 0..60_000 {
        outgoing.do_send(Record(number));
    }

    let stopped = leaving.stop();
    drop(gate);
    stopped.await;
    assert_eq!(join_all(queued).await, [Ok(()), Ok(()), Ok(())]);
    assert_eq!(staying.ended(leaving.id()).await, Cause::ShutDown);
    assert!(
        staying
            .addr::<Probe>(outgoing.id().clone())
            .send(Take())
            .await
            .unwrap()
            .into_iter()
            .eq(0..60_000)
    );
}

/// Spawns two children that print their process ids, and waits to be ended.
async fn be_an_owner() {
    let proc = builder()
        .stop_on_signals()
        .stop_timeout(Duration::from_secs(60))
        .start()
        .await
        .unwrap();
    let probes = proc
        .spawn([("gpus", 2)])
        .await
        .unwrap()
        .spawn::<Probe>("probe", &None)
        .await
        .unwrap();
    let last = &probes.values()[1];
    last.send(Say(format!(
        "{} {}",
        probes.values()[0].send(Locate()).await.unwrap().2,
        last.send(Locate()).await.unwrap().2
    )))
    .await
    .unwrap();
    std::future::pending().await
}

#[actix::test]
async fn children_are_heard_and_never_outlive_their_owner() {
    if role().is_some() {
        return be_an_owner().await;
    }

    for (ending, status) in [(Signal::KILL, None), (Signal::INT, Some(130))] {
        let mut owner = rerun("owner").spawn().unwrap();
        let mut output = lines(&mut owner);
        let children: Vec<u32> = line_after(&mut output, "[gpus=1] ")
            .await
            .split(' ')
            .map(|id| id.parse().unwrap())
            .collect();
        if ending == Signal::KILL {
            suspend(children[0]).await;
        }
        signal(owner.id().unwrap(), ending);
        assert_eq!(owner.wait().await.unwrap().code(), status);

        eventually(|| children.iter().all(|child| has_ended(*child))).await;
    }
}

#[actix::test]
#[allow(unsafe_code)]
async fn a_fork_hides_no_death() {
    if role().is_some() {
        let proc = builder().start().await.unwrap();
        let (_, _gate) = probe_on(&proc, "probe", &proc).await;
        println!("id {}", proc.id());
        std::io::stdin().read_line(&mut String::new()).unwrap();
        // SAFETY: the child makes only async-signal-safe calls. It lives until its input closes.
        unsafe {
            if libc::fork() == 0 {
                libc::write(1, c"forked\n".as_ptr().cast(), 7);
                libc::read(0, [0u8].as_mut_ptr().cast(), 1);
                libc::_exit(0);
            }
        }
        return proc.stopped().await;
    }

    let mut peer = rerun("peer")
        .stdin(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    let mut output = lines(&mut peer);
    let mut input = peer.stdin.take().unwrap();
    let id = line_after(&mut output, "id ").await.parse().unwrap();
    let proc = builder().start().await.unwrap();
    proc.lookup::<Probe>(id, "probe").await.unwrap();
    tokio::io::AsyncWriteExt::write_all(&mut input, b"\n")
        .await
        .unwrap();
    line_after(&mut output, "forked").await;

    peer.kill().await.unwrap();
    assert!(proc.ended(id).await.to_string().contains("nothing listens"));
}
