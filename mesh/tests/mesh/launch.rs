//! Ranks that a launcher started, here by setting its variables. integration/cluster/test runs real
//! launchers.

use std::{net::SocketAddr, process::Stdio};

use actix_mesh::{Error, JoinError, Proc};
use futures_util::future::join_all;
use rustix::process::Signal;
use tokio::{io::AsyncWriteExt, process::Child};

use crate::probe::*;

/// Joins, and prints how that went.
async fn be_a_rank() {
    match Proc::builder().actor::<Probe>().join().await {
        Ok((proc, world)) => {
            println!(
                "outcome {} rank {:?} device {:?}",
                world.shape(),
                world.own_rank(),
                proc.gpu()
            );
            if world.own_rank() == Some(0) {
                let probes = world.spawn::<Probe>("probe", &None).await.unwrap();
                assert!(probes.call(&Take()).await.transpose().is_ok());
            } else {
                proc.ended(world.values()[0]).await;
            }
            proc.stop().await;
        }
        Err(error) => println!("outcome {error}"),
    }
}

/// Starts a process for each list of variables, and gives their outcomes.
async fn launch(ranks: &[String]) -> Vec<String> {
    let rendezvous = private_address().to_string();
    let start = |variables: &String| {
        let mut command = rerun("rank");
        command
            .env("ACTIX_MESH_RENDEZVOUS", &rendezvous)
            .envs(variables.split(' ').filter_map(|pair| pair.split_once('=')));
        command.spawn().unwrap()
    };
    let mut processes: Vec<_> = ranks.iter().map(start).collect();
    let mut outputs: Vec<_> = processes.iter_mut().map(lines).collect();
    let outcomes = join_all(
        outputs
            .iter_mut()
            .map(|output| line_after(output, "outcome ")),
    )
    .await;
    assert!(
        join_all(processes.iter_mut().map(|process| process.wait()))
            .await
            .into_iter()
            .all(|status| status.unwrap().success())
    );

    outcomes
}

#[actix::test]
async fn ranks_meet_with_no_set_up() {
    if role().is_some() {
        return be_a_rank().await;
    }

    let slurm = |rank| {
        format!(
            "SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID={}",
            rank % 2
        )
    };
    let outcomes = launch(&[3, 1, 2, 0].map(slurm)).await;
    assert_eq!(
        outcomes,
        [3, 1, 2, 0].map(|rank| format!(
            "hosts=2, gpus=2 rank Some({rank}) device Some({})",
            rank % 2
        ))
    );
}

#[actix::test]
async fn a_duplicate_rank_is_named() {
    if role().is_some() {
        return be_a_rank().await;
    }

    // Rank 2 never comes, so the rendezvous can end only by the clash, which takes all three.
    let outcomes = launch(&[0, 1, 1].map(|rank| format!("RANK={rank} WORLD_SIZE=3"))).await;
    assert!(
        outcomes
            .iter()
            .all(|outcome| outcome.starts_with("rank 1 is claimed by both")),
        "{outcomes:?}"
    );
}

#[actix::test]
async fn absent_ranks_are_named() {
    if role().is_some() {
        return be_a_rank().await;
    }

    let outcomes = launch(&["RANK=0 WORLD_SIZE=3 ACTIX_MESH_START_TIMEOUT=200ms".into()]).await;
    assert!(
        outcomes[0].starts_with("ranks 1, 2 never arrived"),
        "{outcomes:?}"
    );

    let outcomes = launch(&["RANK=1 WORLD_SIZE=3 ACTIX_MESH_START_TIMEOUT=200ms".into()]).await;
    assert!(
        outcomes[0].starts_with("rank 0 never answered at 127."),
        "{outcomes:?}"
    );
    assert!(launch(&[String::new()]).await[0].starts_with("no launcher found"));
}

#[actix::test]
async fn a_rank_with_the_wrong_secret_is_told() {
    if role().is_some() {
        return be_a_rank().await;
    }

    let address = private_address();
    let start = |rank: &str, secret| {
        let variables = [
            ("RANK", rank),
            ("WORLD_SIZE", "2"),
            ("ACTIX_MESH_SECRET", secret),
        ];
        rerun("rank")
            .envs(variables)
            .env("ACTIX_MESH_RENDEZVOUS", address.to_string())
            .spawn()
            .unwrap()
    };
    let _first = start("0", "one");
    let mut second = start("1", "another");
    assert!(
        line_after(&mut lines(&mut second), "outcome ")
            .await
            .contains("the secrets differ")
    );
}

/// Joins, and then obeys the lines of its input.
async fn be_a_lasting_rank() {
    let (proc, mut world) = match builder().join().await {
        Ok(joined) => joined,
        Err(error) => return println!("outcome {error}"),
    };
    let _held = probe_on(&proc, "probe", &proc).await;
    println!("outcome {}", proc.id());

    loop {
        let read = tokio::task::spawn_blocking(|| std::io::stdin().lines().next());
        let Some(Ok(order)) = read.await.unwrap() else {
            return proc.stop().await;
        };
        if let Ok(lost) = order.parse::<usize>() {
            proc.ended(world.values()[lost]).await;
            println!("lost");
        }

        match proc.world().await {
            Ok(current) => world = current,
            Err(error) => {
                println!("outcome {error}");
                continue;
            }
        }

        let bytes = random(1000);
        let sums = world
            .actors::<Probe>("probe")
            .call(&Checksum(bytes.clone()));
        let expected = Ok(crc32fast::hash(&bytes));
        assert!(sums.await.values().iter().all(|sum| *sum == expected));

        let ids = world.values().iter().map(|id| id.first().to_string());
        println!("outcome {}", Vec::from_iter(ids).join(" "));
    }
}

struct Rank {
    process: Child,
    output: Lines,
}

impl Rank {
    fn start(rendezvous: SocketAddr, rank: usize, liveness: &str) -> Self {
        Self::start_with(rendezvous, rank, ("ACTIX_MESH_LIVENESS", liveness))
    }

    fn start_with(rendezvous: SocketAddr, rank: usize, variable: (&str, &str)) -> Self {
        let mut process = rerun("rank")
            .env("ACTIX_MESH_RENDEZVOUS", rendezvous.to_string())
            .envs([variable])
            .env("RANK", rank.to_string())
            .env("WORLD_SIZE", "3")
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        let output = lines(&mut process);
        Self { process, output }
    }

    async fn outcome(&mut self) -> String {
        line_after(&mut self.output, "outcome ").await
    }

    /// The rank's mesh, once it has lost the rank in `order`, if that is a number.
    async fn world(&mut self, order: impl std::fmt::Display) -> String {
        let input = self.process.stdin.as_mut().unwrap();
        input
            .write_all(format!("{order}\n").as_bytes())
            .await
            .unwrap();
        self.outcome().await
    }
}

/// Three ranks, and their ids.
async fn start_job(rendezvous: SocketAddr, liveness: &str) -> ([Rank; 3], Vec<String>) {
    let mut ranks = [0, 1, 2].map(|rank| Rank::start(rendezvous, rank, liveness));
    let ids = join_all(ranks.iter_mut().map(Rank::outcome)).await;
    (ranks, ids)
}

#[actix::test]
async fn a_restarted_rank_takes_its_place() {
    if role().is_some() {
        return be_a_lasting_rank().await;
    }
    let rendezvous = private_address();
    let (mut ranks, mut ids) = start_job(rendezvous, "120s").await;

    for lost in [1, 0, 2, 0] {
        let refused = Rank::start(rendezvous, lost, "120s").outcome().await;
        let claimed = format!("rank {lost} is claimed by both {}", ids[lost]);
        assert!(refused.starts_with(&claimed), "{refused}");

        ranks[lost].process.kill().await.unwrap();
        ranks[lost] = Rank::start(rendezvous, lost, "120s");
        ids[lost] = ranks[lost].outcome().await;

        for rank in &mut ranks {
            assert_eq!(rank.world("now").await, ids.join(" "));
        }
    }
}

#[actix::test]
async fn a_silent_rank_is_replaced_or_comes_back() {
    if role().is_some() {
        return be_a_lasting_rank().await;
    }
    let rendezvous = private_address();
    let ([mut leader, mut old, mut other], mut ids) = start_job(rendezvous, "3s").await;

    suspend(old.process.id().unwrap()).await;
    let mut new = Rank::start(rendezvous, 1, "3s");
    ids[1] = new.outcome().await;
    assert_eq!(other.world(1).await, ids.join(" "));

    signal(old.process.id().unwrap(), Signal::CONT);
    let refused = old.world(0).await;
    assert!(
        refused.contains("no longer in its job (rank 1 is claimed"),
        "{refused}"
    );

    // Rank 0 is declared dead, and turns out to live.
    suspend(leader.process.id().unwrap()).await;
    let input = other.process.stdin.as_mut().unwrap();
    input.write_all(b"0\n").await.unwrap();
    line_after(&mut other.output, "lost").await;
    signal(leader.process.id().unwrap(), Signal::CONT);
    assert_eq!(other.outcome().await, ids.join(" "));
    assert_eq!(leader.world("now").await, ids.join(" "));
}

#[actix::test]
async fn ranks_stay_out_of_the_next_job_after_a_clean_end() {
    if role().is_some() {
        return be_a_lasting_rank().await;
    }
    let rendezvous = private_address();
    let ([mut leader, mut left, _other], _) = start_job(rendezvous, "120s").await;

    drop(leader.process.stdin.take());
    assert!(leader.process.wait().await.unwrap().success());

    let (mut next, ids) = start_job(rendezvous, "120s").await;
    assert_eq!(next[1].world("now").await, ids.join(" "));
    assert!(left.world(0).await.contains("rank 0 has shut down"));

    let alone = builder().start().await.unwrap().world().await;
    assert!(matches!(alone, Err(Error::Join(JoinError::NotJoined))));
}

#[actix::test]
async fn torchruns_ranks_stay_out_of_the_next_job_after_a_crash() {
    if role().is_some() {
        return be_a_lasting_rank().await;
    }
    let rendezvous = private_address();
    let start = |rank| Rank::start_with(rendezvous, rank, ("TORCHELASTIC_RESTART_COUNT", "0"));

    let mut crashed = [0, 1, 2].map(start);
    join_all(crashed.iter_mut().map(Rank::outcome)).await;
    crashed[0].process.kill().await.unwrap();

    // The survivors find the new rank 0 before its own ranks do.
    let leader = start(0);
    for survivor in &mut crashed[1..] {
        let outcome = survivor.world(0).await;
        assert!(outcome.contains("started another job"), "{outcome}");
    }

    let mut next = [leader, start(1), start(2)];
    let ids = join_all(next.iter_mut().map(Rank::outcome)).await;
    assert_eq!(next[0].world("now").await, ids.join(" "));
}

#[actix::test]
async fn a_leader_gets_a_restarted_worker_and_workers_end_with_it() {
    if role().is_some() {
        let (proc, workers) = builder().lead(0).await.unwrap();
        println!("outcome leading");
        proc.ended(workers.values()[0]).await;

        let world = proc.world().await.unwrap();
        let probe = world.spawn::<Probe>("probe", &None).at_rank(1).await;
        let (_, _, process) = probe.unwrap().send(Locate()).await.unwrap();
        println!("outcome {process}");
        return proc.stopped().await;
    }

    let rendezvous = private_address();
    let [mut leader, mut worker, mut other] =
        [0, 1, 2].map(|rank| Rank::start(rendezvous, rank, "120s"));
    leader.outcome().await;

    worker.process.kill().await.unwrap();
    let worker = Rank::start(rendezvous, 1, "120s");
    assert_eq!(
        leader.outcome().await,
        worker.process.id().unwrap().to_string()
    );

    leader.process.kill().await.unwrap();
    assert_eq!(other.process.wait().await.unwrap().code(), Some(1));
}
