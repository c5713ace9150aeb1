//! Ranks that a launcher started, here by setting its variables. integration/cluster/test runs real
//! launchers.

use actix_mesh::Proc;
use futures_util::future::join_all;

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
