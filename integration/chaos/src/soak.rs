//! A long run in which two workers outlive all faults, and what they hold must stay flat.

use std::time::{Duration, Instant};

use actix_mesh::BoxError;
use actix_mesh_integration::process::Process;
use actix_rdma::Stats;

use crate::{cluster::Cluster, faults::Injector};

/// How many workers are never ended, and are measured.
const SPARED: usize = 2;
/// The soak is cut into this many periods, each with its own medians.
const PERIODS: usize = 5;
/// Each figure, and how far it may rise beyond a tenth: the load is random, so a median wanders.
const FIGURES: [(&str, usize); 8] = [
    ("resident MiB", 8),
    ("heap MiB", 8),
    ("allocated MiB", 4),
    ("allocated and pooled MiB", 8),
    ("descriptors", 4),
    ("threads", 1),
    ("exposures", 2),
    ("registrations", 8),
];

/// One value for each of the [`FIGURES`].
type Sample = [usize; FIGURES.len()];

fn medians(samples: &[Sample]) -> Sample {
    std::array::from_fn(|figure| {
        let mut values: Vec<_> = samples.iter().map(|sample| sample[figure]).collect();
        values.sort_unstable();
        values[values.len() / 2]
    })
}

/// The figures that rose from the second period to the last. In the first, pools and caches are
/// still filling.
fn risen(periods: &[Sample]) -> Vec<String> {
    let warm = periods[1];
    let last = periods[periods.len() - 1];

    let mut risen = Vec::new();
    for (index, (name, slack)) in FIGURES.into_iter().enumerate() {
        let from = warm[index];
        let to = last[index];
        if to > from + from / 10 + slack {
            risen.push(format!("{name} rose from {from} to {to}"));
        }
    }
    risen
}

fn sample(process: Process, stats: &Stats) -> Sample {
    [
        process.memory("VmRSS") >> 20,
        process.memory("RssAnon") >> 20,
        stats.allocated >> 20,
        (stats.allocated + stats.pooled) >> 20,
        process.descriptors(),
        process.threads(),
        stats.exposures,
        stats.registrations,
    ]
}

pub async fn soak(
    cluster: &mut Cluster,
    injector: &mut Injector,
    length: Duration,
) -> Result<(), BoxError> {
    let start = Instant::now();
    // Each spared worker's medians, period by period.
    let mut periods = [const { Vec::new() }; SPARED];
    println!("medians of {:?}", FIGURES.map(|(name, _)| name));

    for period in 1..=PERIODS {
        let period_end = length * period as u32 / PERIODS as u32;
        let mut samples = [const { Vec::new() }; SPARED];

        while samples[0].is_empty() || start.elapsed() < period_end {
            injector.inject(cluster, SPARED).await?;

            let stats = cluster.check_histories().await?;
            for (rank, samples) in samples.iter_mut().enumerate() {
                samples.push(sample(cluster.members[rank].process, &stats[rank]));
            }
        }

        let medians = samples.map(|samples| medians(&samples));
        println!("to {:>4} s: {medians:?}", start.elapsed().as_secs());
        for (periods, medians) in periods.iter_mut().zip(medians) {
            periods.push(medians);
        }
    }

    let risen: Vec<_> = periods.iter().flat_map(|periods| risen(periods)).collect();
    if !risen.is_empty() {
        return Err(format!("the soak is not flat: {}", risen.join("; ")).into());
    }
    Ok(())
}

#[test]
fn a_leak_is_told_from_warming_up() {
    let period = |descriptors| [100, 50, 12, 45, descriptors, 12, 20, 40];
    assert_eq!(risen(&[20, 60, 64, 59, 63].map(period)), [""; 0]);
    assert_eq!(
        risen(&[20, 60, 64, 68, 72].map(period)),
        ["descriptors rose from 60 to 72"]
    );
}
