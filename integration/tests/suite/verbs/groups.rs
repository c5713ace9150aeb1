//! Groups over a NIC: what a collective has registered serves the next.

use std::time::Duration;

use actix_collectives::{Array, Group, Reduction};
use actix_mesh::Proc;
use actix_rdma::{Rdma, Region, Transport};
use futures_util::future::try_join_all;

use super::guest::output;

struct World {
    procs: Vec<Proc>,
    ranks: Vec<Group>,
}

impl World {
    async fn new(size: usize) -> Self {
        let rdma = Rdma::default().transports([Transport::Verbs]);
        let builder = Proc::builder()
            .secret("groups")
            .plugin(rdma.devices(["rxe0"]));
        let starting = (0..size).map(|_| builder.clone().start());
        let procs = try_join_all(starting).await.unwrap();

        let ids: Vec<_> = procs.iter().map(Proc::id).collect();
        let joins = procs.iter().map(|proc| {
            let join = Group::join(proc, &ids, "world");
            join.timeout(Duration::from_secs(300)).into_future()
        });
        let ranks = try_join_all(joins).await.unwrap();
        Self { procs, ranks }
    }

    /// How many registrations the kernel sees while `action` runs, also of those that end again.
    ///
    /// It numbers them in turn, so the numbers of a read before and of a read after tell.
    async fn registrations_in(&self, action: impl Future<Output = ()>) -> u64 {
        let reader = Rdma::of(&self.procs[0]).unwrap();
        let owner = Rdma::of(&self.procs[1]).unwrap();
        let exposure = owner.expose(Region::from(vec![0; 8192])).await.unwrap();
        let next_number = async || {
            let fresh = Region::from(vec![0; 8192]);
            reader
                .read(&exposure.handle(), fresh.clone())
                .await
                .unwrap();
            newest_registration()
        };

        let before = next_number().await;
        action.await;
        next_number().await - before - 1
    }

    /// Reduces random numbers in `arrays`, and checks the result.
    async fn all_reduce(&self, arrays: &[Array], reduction: Reduction) {
        let mut sums = vec![0; arrays[0].len()];
        for array in arrays {
            let values: Vec<i32> = sums.iter().map(|_| fastrand::i32(0..1 << 20)).collect();
            let source = Array::from_slice(&values);
            array.region().copy_from(source.region()).unwrap();
            for (sum, value) in sums.iter_mut().zip(values) {
                *sum += value;
            }
        }
        if reduction == Reduction::Average {
            sums.iter_mut().for_each(|sum| *sum /= arrays.len() as i32);
        }

        let works = self.ranks.iter().zip(arrays);
        let works = works.map(|(group, array)| group.all_reduce(array, reduction));
        try_join_all(works).await.unwrap();
        for array in arrays {
            assert!(array.to_vec::<i32>().unwrap() == sums);
        }
    }

    fn arrays(&self, len: usize) -> Vec<Array> {
        let zeros = vec![0i32; len];
        let arrays = self.ranks.iter().map(|_| Array::from_slice(&zeros));
        arrays.collect()
    }
}

fn newest_registration() -> u64 {
    let listing = output("rdma resource show mr dev rxe0");
    let words: Vec<_> = listing.split_whitespace().collect();
    let numbers = words.windows(2).filter(|pair| pair[0] == "mrn");
    numbers.map(|pair| pair[1].parse().unwrap()).max().unwrap()
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn identical_all_reduces_soon_register_nothing() {
    let world = World::new(2).await;

    // An average of integers is summed in memory of the group's own. The last takes several
    // outboxes for each step.
    let cases = [
        (Reduction::Sum, 33_000, 100),
        (Reduction::Average, 17_000, 3),
        (Reduction::Sum, 2_200_000, 1),
    ];
    for (reduction, len, repeats) in cases {
        let arrays = world.arrays(len);
        let first = world.all_reduce(&arrays, reduction);
        assert!(world.registrations_in(first).await > 0);

        let later = async || {
            for _ in 0..repeats {
                world.all_reduce(&arrays, reduction).await;
            }
        };

        // A run whose steps overlap more than any before it adds a buffer to a pool.
        let mut growths = 0;
        while world.registrations_in(later()).await > 0 {
            growths += 1;
            assert!(growths < 4, "{len} elements");
        }
    }
    assert!(world.ranks[0].bytes_read(Transport::Verbs) > 100 * 4 * 33_000);
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn identical_sends_register_nothing_after_the_first() {
    let world = World::new(2).await;
    let arrays = world.arrays(20_000);
    let send = async |value: i32| {
        let values = Array::from_slice(&vec![value; 20_000]);
        arrays[0].region().copy_from(values.region()).unwrap();

        let receive = world.ranks[1].recv(0, 7, &arrays[1]);
        world.ranks[0].send(1, 7, &arrays[0]).await.unwrap();
        receive.await.unwrap();
        assert!(arrays[1].to_vec::<i32>().unwrap() == vec![value; 20_000]);
    };

    send(fastrand::i32(..)).await;
    assert_eq!(world.registrations_in(send(fastrand::i32(..))).await, 0);
}
