//! Times both all-reduce algorithms by size, on procs in this process, to find where the ring
//! overtakes.
//!
//! `cargo run --release -p actix-collectives --example crossover -- [RANKS...]`

use std::time::{Duration, Instant};

use actix_collectives::{Algorithm, Array, Group, Reduction};
use actix_mesh::{BoxError, Proc};
use futures_util::future::try_join_all;

const ALGORITHMS: [Algorithm; 2] = [Algorithm::HalvingDoubling, Algorithm::Ring];
const RUNS: usize = 21;

/// The median time of each algorithm. They take turns, so that noise hits both alike.
async fn medians(ranks: &[Group], bytes: usize) -> Result<[Duration; 2], BoxError> {
    let random = || Array::from_slice(&Vec::from_iter((0..bytes / 4).map(|_| fastrand::f32())));
    let data = Vec::from_iter(ranks.iter().map(|_| random()));
    let mut times = [Vec::new(), Vec::new()];

    for _ in 0..RUNS {
        for (algorithm, times) in ALGORITHMS.into_iter().zip(&mut times) {
            let sum = |rank: &Group| {
                rank.with_algorithm(algorithm)
                    .all_reduce(&data[rank.rank()], Reduction::Sum)
            };

            let began = Instant::now();
            try_join_all(ranks.iter().map(sum)).await?;
            times.push(began.elapsed());
        }
    }

    Ok(times.map(|mut times| *times.select_nth_unstable(RUNS / 2).1))
}

#[actix::main]
async fn main() -> Result<(), BoxError> {
    let sizes: Result<Vec<usize>, _> = std::env::args().skip(1).map(|text| text.parse()).collect();
    let mut sizes = sizes.map_err(|_| "the arguments are numbers of ranks, such as 3 4 7")?;
    if sizes.is_empty() {
        sizes = vec![3, 4, 7];
    }

    let builder = Proc::builder()
        .secret(&fastrand::u128(..).to_string())
        .plugin(actix_rdma::Rdma::default());

    println!("ranks      KiB  halving-doubling      ring");
    for size in sizes {
        let procs = try_join_all((0..size).map(|_| builder.clone().start())).await?;
        let ids = Vec::from_iter(procs.iter().map(Proc::id));
        let ranks = try_join_all(
            procs
                .iter()
                .map(|proc| Group::join(proc, &ids, "crossover").into_future()),
        )
        .await?;

        for kib in [4, 64, 256, 1024, 4096, 16384] {
            let [halving, ring] = medians(&ranks, kib << 10).await?;
            println!("{size:5} {kib:8} {halving:17.1?} {ring:9.1?}");
        }
    }
    Ok(())
}
