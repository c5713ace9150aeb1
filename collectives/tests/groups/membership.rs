//! Forming groups, and keeping them apart.

use actix_collectives::{Array, Error, Group, Reduction, Source};
use actix_mesh::Proc;
use futures_util::{FutureExt, future::try_join_all};

use crate::world::{BRIEFLY, PATIENCE, World, assert_holds, join, random};

#[actix::test]
async fn no_rank_leaves_a_barrier_before_the_late_one_enters() {
    let mut world = World::new(5).await;
    for _ in 0..2 {
        for late in (0..5).cycle().take(100) {
            let early = || world.ranks.iter().filter(|on| on.rank() != late);
            let waiting = Vec::from_iter(early().map(Group::barrier));

            // Enough messages between all pairs for any news of the barrier to get round.
            for (from, to) in early().flat_map(|from| world.ranks.iter().map(move |to| (from, to)))
            {
                from.send(to.rank(), 0, random(0, 0)).await.unwrap();
            }
            assert!(!waiting.iter().any(|barrier| barrier.is_done()));

            world.ranks[late].barrier().await.unwrap();
            try_join_all(waiting).await.unwrap();
        }

        // The old group leaves a barrier half entered.
        for on in &world.ranks[..4] {
            on.barrier().detach();
        }
        world.ranks = join(&world.procs, "world").await;
    }
}

#[actix::test]
async fn ranks_may_list_each_other_as_different_incarnations() {
    let world = World::new(2).await;
    let [zero, one] = [&world.procs[0], &world.procs[1]];
    let later = format!("{}.1", zero.id()).parse().unwrap();
    let lists = [[zero.id(), one.id()], [later, one.id()]];

    let (on_zero, on_one) = tokio::try_join!(
        Group::join(zero, &lists[0], "again").into_future(),
        Group::join(one, &lists[1], "again").into_future()
    )
    .unwrap();

    let room = random(100_000, 99);
    let sending = on_zero.send(1, 0, random(100_000, 1));
    on_one.recv(Source::Any, 0, &room).await.unwrap();
    sending.await.unwrap();
    assert_holds(&room, 100_000, 1);
}

#[actix::test]
async fn groups_of_the_same_procs_do_not_mix() {
    let world = World::new(4).await;
    let reversed = Vec::from_iter(world.procs.iter().rev().cloned());
    let (twin, backwards, pair) = tokio::join!(
        join(&world.procs, "world"),
        join(&reversed, "world"),
        join(&world.procs[..2], "world")
    );
    let groups = [&world.ranks, &twin, &backwards, &pair];

    let mut sums = Vec::new();
    for (scale, on) in (1..)
        .zip(groups)
        .flat_map(|(scale, ranks)| ranks.iter().map(move |on| (scale, on)))
    {
        let data = Array::from_slice(&[scale * 100u64]);
        sums.push((
            on.all_reduce(&data, Reduction::Sum),
            data,
            scale * 100 * on.size() as u64,
        ));
    }

    for (seed, ranks) in (0..).zip(groups) {
        ranks[0].send(1, 0, random(8, seed)).await.unwrap();
    }
    for (seed, ranks) in groups.iter().enumerate().rev() {
        let room = random(8, 99);
        ranks[1].recv(Source::Any, 0, &room).await.unwrap();
        assert_holds(&room, 8, seed as u64);
    }

    for (work, data, expected) in sums {
        work.await.unwrap();
        assert_eq!(data.to_vec::<u64>().unwrap(), [expected]);
    }
}

#[actix::test]
async fn ranks_that_finish_and_go_fail_nobody() {
    let world = World::new(5).await;
    for _ in 0..20 {
        let last_words = |on: Group| on.all_reduce(&Array::from_slice(&[1u8]), Reduction::Sum);
        try_join_all(
            join(&world.procs, "brief")
                .await
                .into_iter()
                .map(last_words),
        )
        .await
        .unwrap();
    }
}

#[actix::test]
async fn a_join_that_times_out_names_the_missing_and_can_be_tried_again() {
    let world = World::new(3).await;
    let ids = Vec::from_iter(world.procs.iter().map(Proc::id));

    let error = Group::join(&world.procs[1], &ids, "late")
        .timeout(BRIEFLY)
        .await
        .unwrap_err();
    assert!(error.to_string().contains("for rank 0, rank 2"), "{error}");

    // The last question of that join must not find the next one.
    world.ranks[1].send(2, 0, random(0, 0)).await.unwrap();
    try_join_all(join(&world.procs, "late").await.iter().map(Group::barrier))
        .await
        .unwrap();
}

#[actix::test]
async fn a_join_that_makes_no_sense_is_refused() {
    let world = World::new(2).await;
    let bare = Proc::builder().start().await.unwrap();
    let proc = &world.procs[0];
    let other = world.procs[1].id();
    let cases = [
        (proc, vec![other], "not among its ranks"),
        (proc, vec![proc.id(), other, other], "listed twice"),
        (&bare, vec![bare.id()], "no RdmaManagerActor"),
    ];

    for (proc, ids, reason) in cases {
        let error = Group::join(proc, &ids, "bad").await.unwrap_err();
        assert!(
            matches!(&error, Error::Join { reason: text, .. } if text.contains(reason)),
            "{error}"
        );
    }
}

#[actix::test]
async fn a_join_is_refused_while_its_twin_is_in_progress() {
    let world = World::new(2).await;
    let ids = Vec::from_iter(world.procs.iter().map(Proc::id));
    let begin = |rank: usize| {
        Group::join(&world.procs[rank], &ids, "twin")
            .timeout(PATIENCE)
            .into_future()
    };

    let mut first = begin(0);
    assert!((&mut first).now_or_never().is_none());
    let error = begin(0).await.unwrap_err();
    assert!(
        matches!(&error, Error::Join { reason, .. } if reason.contains("already joining")),
        "{error}"
    );

    let ranks = try_join_all([first, begin(1)]).await.unwrap();
    try_join_all(ranks.iter().map(Group::barrier))
        .await
        .unwrap();
}
