//! Ranks in processes of their own, which can die.

use std::{
    cell::{OnceCell, RefCell},
    rc::Rc,
};

use actix::prelude::*;
use actix_collectives::{Array, Error, Group, Reduction};
use actix_mesh::{ActorMesh, BoxError, Place, Proc, ProcId, ProcMesh, Spawnable, remote};
use actix_rdma::Rdma;
use serde::{Deserialize, Serialize};

use crate::world::{LARGE, PATIENCE, World, assert_holds, random};

struct Rank {
    proc: Proc,
    group: Rc<OnceCell<Group>>,
    other_groups: Rc<RefCell<Vec<Group>>>,
}

#[derive(Clone, Message, Serialize, Deserialize)]
#[rtype(result = "Result<u64, Error>")]
enum Order {
    Join(Vec<ProcId>),
    /// Sums this many copies of one more than the rank, and answers with the sum.
    Sum(usize),
    /// Sums until that fails.
    KeepSumming,
    /// Joins one more group, uses it and keeps it, and answers with the number of threads.
    JoinAnother(Vec<ProcId>),
    SendAndExit,
    Exit,
}

impl Actor for Rank {
    type Context = Context<Self>;
}

impl Spawnable for Rank {
    type Args = ();

    async fn build((): (), place: Place) -> Result<Self, BoxError> {
        Ok(Self {
            proc: place.proc().clone(),
            group: Rc::default(),
            other_groups: Rc::default(),
        })
    }
}

async fn sum(group: &Group, count: usize) -> Result<u64, Error> {
    let data = Array::from_slice(&vec![group.rank() as u64 + 1; count]);
    group.all_reduce(&data, Reduction::Sum).await?;

    let sums = data.to_vec::<u64>()?;
    assert!(sums.iter().all(|sum| *sum == sums[0]));
    Ok(sums[0])
}

impl Handler<Order> for Rank {
    type Result = ResponseFuture<Result<u64, Error>>;

    fn handle(&mut self, order: Order, _: &mut Context<Self>) -> Self::Result {
        let proc = self.proc.clone();
        let cell = self.group.clone();
        let others = self.other_groups.clone();

        Box::pin(async move {
            let group = || cell.get().unwrap();
            match order {
                Order::Join(procs) => {
                    let joined = Group::join(&proc, &procs, "ranks")
                        .timeout(PATIENCE)
                        .await?;
                    return Ok(cell.get_or_init(|| joined).rank() as u64);
                }
                Order::Sum(count) => return sum(group(), count).await,
                Order::KeepSumming => loop {
                    sum(group(), LARGE).await?;
                },
                Order::JoinAnother(procs) => {
                    let another = Group::join(&proc, &procs, "another")
                        .timeout(PATIENCE)
                        .await?;
                    sum(&another, 1).await?;
                    others.borrow_mut().push(another);

                    return Ok(std::fs::read_dir("/proc/self/task").unwrap().count() as u64);
                }
                Order::SendAndExit => group().send(0, 4, random(100, 4)).await?,
                Order::Exit => {}
            }
            std::process::exit(0)
        })
    }
}

remote!(Rank: Order);

async fn leader() -> Proc {
    Proc::builder()
        .plugin(Rdma::default())
        .actor::<Rank>()
        .start()
        .await
        .unwrap()
}

async fn spawn(leader: &Proc, size: usize) -> (ProcMesh, ActorMesh<Rank>) {
    let procs = leader.spawn([("ranks", size)]).await.unwrap();
    let ranks = procs.spawn::<Rank>("rank", &()).await.unwrap();
    (procs, ranks)
}

async fn answers(ranks: &ActorMesh<Rank>, order: Order) -> Vec<u64> {
    ranks
        .call(&order)
        .await
        .transpose()
        .unwrap()
        .transpose()
        .unwrap()
        .values()
        .to_vec()
}

#[actix::test]
async fn slices_of_a_proc_mesh_form_groups_of_their_own() {
    let leader = leader().await;
    let (procs, ranks) = spawn(&leader, 5).await;

    for slice in [0..2, 2..5] {
        let ids = procs
            .slice("ranks", slice.clone())
            .unwrap()
            .values()
            .to_vec();
        let joined = answers(
            &ranks.slice("ranks", slice.clone()).unwrap(),
            Order::Join(ids),
        )
        .await;
        assert_eq!(joined, Vec::from_iter(0..slice.len() as u64));
    }

    assert_eq!(answers(&ranks, Order::Sum(LARGE)).await, [3, 3, 6, 6, 6]);
    leader.stop().await;
}

// The ranks are processes of their own, so that no other test's threads are counted.
#[actix::test]
async fn groups_after_the_first_add_no_threads() {
    let leader = leader().await;
    let (procs, ranks) = spawn(&leader, 2).await;
    let join = Order::JoinAnother(procs.values().to_vec());

    let with_one = answers(&ranks, join.clone()).await;
    for groups in 2..=30 {
        let with_more = answers(&ranks, join.clone()).await;

        for (now, before) in with_more.iter().zip(&with_one) {
            assert!(
                now <= before,
                "{before} threads, and {now} with {groups} groups"
            );
        }
    }

    leader.stop().await;
}

#[derive(Clone, Copy, PartialEq)]
enum Moment {
    BeforeJoining,
    BeforeTraffic,
    AmidTraffic,
}

async fn the_others_name(leader: &Proc, victim: usize, moment: Moment) {
    let (procs, ranks) = spawn(leader, 3).await;

    let mut order = Order::Join(procs.values().to_vec());
    if moment != Moment::BeforeJoining {
        answers(&ranks, order).await;
        order = Order::KeepSumming;
    }

    let mut summing = None;
    if moment == Moment::AmidTraffic {
        answers(&ranks, Order::Sum(LARGE)).await;
        summing = Some(ranks.values()[victim].send(Order::KeepSumming));
    }

    let others = Vec::from_iter(
        (0..3)
            .filter(|rank| *rank != victim)
            .map(|rank| ranks.values()[rank].send(order.clone())),
    );

    ranks.values()[victim].send(Order::Exit).await.unwrap_err();
    for other in others {
        let error = other.await.unwrap().unwrap_err();
        assert!(
            matches!(error, Error::Gone { rank, .. } if rank == victim),
            "{error}"
        );
    }

    drop(summing);
    procs.stop().await;
}

#[actix::test]
async fn a_rank_that_exits_is_named_by_the_others() {
    let leader = leader().await;
    for victim in 0..3 {
        for moment in [
            Moment::BeforeJoining,
            Moment::BeforeTraffic,
            Moment::AmidTraffic,
        ] {
            the_others_name(&leader, victim, moment).await;
        }
    }
}

#[actix::test]
async fn a_death_ends_a_wait_for_a_rank_that_is_only_late() {
    let leader = leader().await;
    let (procs, ranks) = spawn(&leader, 4).await;
    answers(&ranks, Order::Join(procs.values().to_vec())).await;

    let waiting = ranks.values()[0].send(Order::Sum(1));
    ranks.values()[3].send(Order::Exit).await.unwrap_err();
    assert!(matches!(
        waiting.await.unwrap(),
        Err(Error::Gone { rank: 3, .. })
    ));
    leader.stop().await;
}

#[actix::test]
async fn a_small_send_outlives_its_sender() {
    let leader = leader().await;
    let (procs, ranks) = spawn(&leader, 1).await;
    let ids = vec![leader.id(), procs.values()[0]];
    let (group, _) = tokio::join!(
        Group::join(&leader, &ids, "ranks"),
        answers(&ranks, Order::Join(ids.clone()))
    );

    let group = group.unwrap();
    let room = random(100, 0);
    ranks.values()[0]
        .send(Order::SendAndExit)
        .await
        .unwrap_err();
    assert!(matches!(
        group.recv(1, 5, &room).await,
        Err(Error::Gone { rank: 1, .. })
    ));

    assert_eq!(group.recv(1, 4, &room).await.unwrap().len, 100);
    assert_holds(&room, 100, 4);
    assert!(matches!(
        group.recv(1, 4, &room).await,
        Err(Error::Gone { rank: 1, .. })
    ));
}

#[actix::test]
#[allow(unsafe_code)]
async fn a_fork_is_refused_and_leaves_its_parent_in_the_group() {
    let mut world = World::new(2).await;
    let group = world.ranks.remove(0);
    let inherited = group.barrier();
    let room = random(1, 0);

    // SAFETY: the child takes no lock but the allocator's, and exits without unwinding.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let results = [
            inherited.wait(),
            group.barrier().wait(),
            group.recv(1, 0, &room).wait().map(drop),
            group.leave().wait(),
        ];
        let is_refused = |result: &Result<(), Error>| match result {
            Err(Error::Invalid { reason, .. }) => reason.contains("fork"),
            _ => false,
        };
        let status = i32::from(!results.iter().all(is_refused));

        drop(inherited);
        drop(group);
        // SAFETY: it only ends the process.
        unsafe { libc::_exit(status) };
    }

    let mut status = -1;
    // SAFETY: `status` is valid for the call.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0);

    world.ranks[0].barrier().await.unwrap();
    inherited.await.unwrap();
}
