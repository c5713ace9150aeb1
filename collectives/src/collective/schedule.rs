//! Who sends which elements to whom, step by step. It has no I/O.

use std::ops::Range;

/// What one rank does at once. A message goes from one step to the peer's step of the same number.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Step {
    pub number: u32,
    pub send: Option<(usize, Range<usize>)>,
    pub receive: Option<(usize, Range<usize>)>,
    /// What arrives is combined with what is there, rather than replacing it.
    pub combines: bool,
}

/// The `index`th of `parts` nearly equal pieces of `count` elements.
pub(crate) fn piece(count: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| count / parts * index + index.min(count % parts);
    start(index)..start(index + 1)
}

/// All-reduce in 2(n-1) steps between neighbours, which moves the fewest bytes.
pub(crate) fn ring(rank: usize, ranks: usize, count: usize) -> Vec<Step> {
    let behind = |distance: usize| (rank + 2 * ranks - distance) % ranks;
    let step = |number: usize| Step {
        number: number as u32,
        send: Some(((rank + 1) % ranks, piece(count, ranks, behind(number)))),
        receive: Some((behind(1), piece(count, ranks, behind(number + 1)))),
        combines: number < ranks - 1,
    };
    (0..2 * (ranks - 1)).map(step).collect()
}

/// All-reduce by recursive halving and doubling, in at most 2 log n + 2 steps.
///
/// Partners stop halving at `whole` elements: swapping all of a piece saves the step that would double it again.
/// Whatever the count, a rank first meets the same partners in the same order. So ranks that disagree still hear from
/// each other, and no rank ends before all have begun.
pub(crate) fn halving_doubling(rank: usize, ranks: usize, count: usize, whole: usize) -> Vec<Step> {
    let levels = ranks.ilog2();
    let (core, last) = (1 << levels, 2 * levels + 1);
    let step = |number,
                peer: usize,
                send: Option<Range<usize>>,
                receive: Option<Range<usize>>,
                combines| Step {
        number,
        send: send.map(|range| (peer, range)),
        receive: receive.map(|range| (peer, range)),
        combines,
    };
    // Ranks beyond a power of two hand their data to a host, and get the result from it.
    if let Some(host) = rank.checked_sub(core) {
        return vec![
            step(0, host, Some(0..count), None, true),
            step(last, host, None, Some(0..count), false),
        ];
    }
    let (mut halving, mut doubling, mut ours) = (Vec::new(), Vec::new(), 0..count);
    if rank + core < ranks {
        halving.push(step(0, rank + core, None, Some(0..count), true));
        doubling.push(step(last, rank + core, Some(0..count), None, false));
    }
    for level in 1..=levels {
        let peer = rank ^ (1 << (level - 1));
        let mut theirs = ours.clone();
        if ours.len() > whole {
            let middle = ours.start + ours.len() / 2;
            let (low, high) = (ours.start..middle, middle..ours.end);
            (ours, theirs) = if rank < peer {
                (low, high)
            } else {
                (high, low)
            };
            doubling.push(step(
                last - level,
                peer,
                Some(ours.clone()),
                Some(theirs.clone()),
                false,
            ));
        }
        halving.push(step(level, peer, Some(theirs), Some(ours.clone()), true));
    }
    halving.extend(doubling.into_iter().rev());
    halving
}

/// A rank's parent and children in the binomial tree under `root`.
pub(crate) fn tree(rank: usize, ranks: usize, root: usize) -> (Option<usize>, Vec<usize>) {
    let place = (rank + ranks - root) % ranks;
    let rank_at = |place: usize| (place + root) % ranks;
    let parent = place.checked_ilog2().map(|bit| rank_at(place - (1 << bit)));
    let first = place.checked_ilog2().map_or(0, |bit| bit + 1);
    let children = (first..)
        .map(|bit| place + (1 << bit))
        .take_while(|child| *child < ranks);
    (parent, children.map(rank_at).collect())
}

/// The other ranks, starting after `rank`, so that they don't all turn to the same one first.
pub(crate) fn others(rank: usize, ranks: usize) -> impl Iterator<Item = usize> + Clone + Send {
    (1..ranks).map(move |distance| (rank + distance) % ranks)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs all ranks in lock step. An element is the set of ranks summed into it, which must never overlap.
    fn simulate(ranks: usize, count: usize, schedule: impl Fn(usize) -> Vec<Step>) {
        let plans: Vec<_> = (0..ranks).map(schedule).collect();
        assert!(
            plans
                .iter()
                .all(|plan| plan.is_sorted_by(|a, b| a.number < b.number))
        );
        let mut data: Vec<_> = (0..ranks).map(|rank| vec![1u64 << rank; count]).collect();
        for number in 0..2 * ranks as u32 + 2 {
            let before = data.clone();
            let at = |rank: usize| plans[rank].iter().find(|step| step.number == number);
            for (rank, step) in (0..ranks).filter_map(|rank| Some((rank, at(rank)?))) {
                if let Some((peer, range)) = step.send.clone() {
                    assert_eq!(at(peer).unwrap().receive, Some((rank, range)));
                }
                let Some((peer, range)) = step.receive.clone() else {
                    continue;
                };
                assert_eq!(at(peer).unwrap().send, Some((rank, range.clone())));
                for index in range {
                    let kept = if step.combines {
                        before[rank][index]
                    } else {
                        0
                    };
                    assert_eq!(kept & before[peer][index], 0);
                    data[rank][index] = kept | before[peer][index];
                }
            }
        }
        assert!(
            data.iter().flatten().all(|set| *set == (1 << ranks) - 1),
            "{ranks} ranks, {count} elements"
        );
    }

    #[test]
    fn every_rank_ends_with_every_contribution_once() {
        for (ranks, count) in
            (1..=33).flat_map(|ranks| [0, 1, 2, 7, 32, 101].map(|count| (ranks, count)))
        {
            simulate(ranks, count, |rank| ring(rank, ranks, count));
            for whole in [1, 12, 1000] {
                simulate(ranks, count, |rank| {
                    halving_doubling(rank, ranks, count, whole)
                });
            }
        }
    }

    #[test]
    fn a_tree_reaches_every_rank_once() {
        for (ranks, root) in (1..=33).flat_map(|ranks| (0..ranks).map(move |root| (ranks, root))) {
            let (mut reached, mut next) = (Vec::new(), vec![(None, root)]);
            while let Some((sender, rank)) = next.pop() {
                let (parent, children) = tree(rank, ranks, root);
                assert_eq!(parent, sender);
                reached.push(rank);
                next.extend(children.into_iter().map(|child| (Some(rank), child)));
            }
            reached.sort_unstable();
            assert_eq!(reached, Vec::from_iter(0..ranks));
        }
    }
}
