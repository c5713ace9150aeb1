//! A long run in which two workers outlive all faults, and what they hold must stay flat.

use std::time::{Duration, Instant};

use actix_mesh::BoxError;
use actix_rdma::Stats;

use crate::{cluster::Cluster, faults::Dealer};

const SPARED: usize = 2;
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

type Sample = [usize; FIGURES.len()];

fn medians(samples: &[Sample]) -> Sample {
    std::array::from_fn(|figure| {
        let mut values: Vec<_> = samples.iter().map(|sample| sample[figure]).collect();
        values.sort_unstable();
        values[values.len() / 2]
    })
}

/// The figures that rose from the second period to the last. In the first, pools and caches are still filling.
fn risen(periods: &[Sample]) -> Vec<String> {
    let figures = FIGURES
        .iter()
        .zip(periods[1].iter().zip(periods[periods.len() - 1]));
    let risen = figures.filter(|((_, slack), (warm, last))| *last > *warm + *warm / 10 + slack);
    risen
        .map(|((name, _), (warm, last))| format!("{name} rose from {warm} to {last}"))
        .collect()
}

pub async fn soak(
    cluster: &mut Cluster,
    dealer: &mut Dealer,
    length: Duration,
) -> Result<(), BoxError> {
    let (start, mut periods) = (Instant::now(), [const { Vec::new() }; SPARED]);
    println!("medians of {:?}", FIGURES.map(|(name, _)| name));
    for period in 1..=PERIODS {
        let mut samples = [const { Vec::new() }; SPARED];
        while samples[0].is_empty() || start.elapsed() < length * period as u32 / PERIODS as u32 {
            dealer.deal(cluster, SPARED).await?;
            let stats = cluster.debrief().await?;
            for ((samples, stats), member) in samples.iter_mut().zip(stats).zip(&cluster.members) {
                let process = member.process;
                let [resident, heap] =
                    ["VmRSS", "RssAnon"].map(|field| process.memory(field) >> 20);
                let (descriptors, threads) = (process.descriptors(), process.threads());
                let Stats {
                    allocated,
                    pooled,
                    exposures,
                    registrations,
                    ..
                } = stats;
                let [allocated, kept] = [allocated, allocated + pooled].map(|bytes| bytes >> 20);
                samples.push([
                    resident,
                    heap,
                    allocated,
                    kept,
                    descriptors,
                    threads,
                    exposures,
                    registrations,
                ]);
            }
        }
        let medians = samples.map(|samples| medians(&samples));
        println!("to {:>4} s: {medians:?}", start.elapsed().as_secs());
        periods
            .iter_mut()
            .zip(medians)
            .for_each(|(periods, medians)| periods.push(medians));
    }
    let risen: Vec<_> = periods.iter().flat_map(|periods| risen(periods)).collect();
    if risen.is_empty() {
        Ok(())
    } else {
        Err(format!("the soak is not flat: {}", risen.join("; ")).into())
    }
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
