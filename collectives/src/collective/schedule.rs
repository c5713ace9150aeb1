//! Who sends which elements to whom, step by step. It has no I/O.

use std::ops::Range;

/// What one rank does at once. A message goes from one step to the peer's step of the same number.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Step {
    pub number: u32,
    pub send: Option<Transfer>,
    pub receive: Option<Transfer>,
    /// What arrives is combined with what is there, rather than replacing it.
    pub combines: bool,
}

/// Elements that go to a peer, or come from it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Transfer {
    pub peer: usize,
    pub elements: Range<usize>,
}

impl Step {
    /// A step that moves nothing yet.
    fn new(number: u32) -> Self {
        Self {
            number,
            send: None,
            receive: None,
            combines: false,
        }
    }

    fn send(mut self, peer: usize, elements: Range<usize>) -> Self {
        self.send = Some(Transfer { peer, elements });
        self
    }

    /// Receives elements that replace ours.
    fn receive(mut self, peer: usize, elements: Range<usize>) -> Self {
        self.receive = Some(Transfer { peer, elements });
        self
    }

    /// Receives elements that are combined with ours.
    fn combine(mut self, peer: usize, elements: Range<usize>) -> Self {
        self.combines = true;
        self.receive(peer, elements)
    }
}

/// The `index`th of `parts` nearly equal pieces of `count` elements.
pub(super) fn piece(count: usize, parts: usize, index: usize) -> Range<usize> {
    // The first pieces have one element more, until the remainder is used up.
    let start = |index: usize| count / parts * index + index.min(count % parts);
    start(index)..start(index + 1)
}

/// All-reduce in 2(n-1) steps between neighbours, which moves the fewest bytes.
///
/// Each rank passes on the piece that it received in the step before. A piece goes round once to
/// collect every rank's share, and once more to hand out the result.
pub(super) fn ring(rank: usize, ranks: usize, count: usize) -> Vec<Step> {
    let behind = |distance: usize| (rank + 2 * ranks - distance) % ranks;
    let next = (rank + 1) % ranks;
    let previous = behind(1);

    let step = |number: usize| {
        let sent = piece(count, ranks, behind(number));
        let received = piece(count, ranks, behind(number + 1));

        let step = Step::new(number as u32).send(next, sent);
        if number < ranks - 1 {
            step.combine(previous, received)
        } else {
            step.receive(previous, received)
        }
    };

    (0..2 * (ranks - 1)).map(step).collect()
}

/// All-reduce by recursive halving and doubling, in at most 2 log n + 2 steps.
///
/// At each level a rank has a partner, and the two split the elements that they are responsible
/// for: each combines one half. They then swap the results, with the levels in reverse.
///
/// Partners stop halving at `whole` elements: swapping all of a piece saves the step that would
/// double it again. Whatever the count, a rank first meets the same partners in the same order. So
/// ranks that disagree still hear from each other, and no rank ends before all have begun.
pub(super) fn halving_doubling(rank: usize, ranks: usize, count: usize, whole: usize) -> Vec<Step> {
    let levels = ranks.ilog2();
    let paired_ranks = 1 << levels;
    let last = 2 * levels + 1;

    // A rank beyond the last power of two hands its data to a proxy, and gets the result from it.
    if let Some(proxy) = rank.checked_sub(paired_ranks) {
        return vec![
            Step::new(0).send(proxy, 0..count),
            Step::new(last).receive(proxy, 0..count),
        ];
    }

    let mut halving = Vec::new();
    // These are in reverse, so that each is pushed with the halving step that it undoes.
    let mut doubling = Vec::new();

    let extra_rank = rank + paired_ranks;
    if extra_rank < ranks {
        halving.push(Step::new(0).combine(extra_rank, 0..count));
        doubling.push(Step::new(last).send(extra_rank, 0..count));
    }

    let mut ours = 0..count;
    for level in 1..=levels {
        let peer = rank ^ (1 << (level - 1));
        let mut theirs = ours.clone();

        if ours.len() > whole {
            // The lower rank takes the lower half.
            let middle = ours.start + ours.len() / 2;
            if rank < peer {
                ours.end = middle;
                theirs.start = middle;
            } else {
                ours.start = middle;
                theirs.end = middle;
            }

            let step = Step::new(last - level).send(peer, ours.clone());
            doubling.push(step.receive(peer, theirs.clone()));
        }

        let step = Step::new(level).send(peer, theirs);
        halving.push(step.combine(peer, ours.clone()));
    }

    halving.extend(doubling.into_iter().rev());
    halving
}

/// A rank's neighbours in a tree.
pub(super) struct TreeNode {
    /// `None` for the root.
    pub parent: Option<usize>,
    pub children: Vec<usize>,
}

/// A rank's place in the binomial tree under `root`.
pub(super) fn tree(rank: usize, ranks: usize, root: usize) -> TreeNode {
    // Places count from the root. A place's parent is that place without its highest bit.
    let place = (rank + ranks - root) % ranks;
    let rank_at = |place: usize| (place + root) % ranks;
    let highest_bit = place.checked_ilog2();

    let parent = highest_bit.map(|bit| rank_at(place - (1 << bit)));

    let first_free_bit = highest_bit.map_or(0, |bit| bit + 1);
    let children = (first_free_bit..)
        .map(|bit| place + (1 << bit))
        .take_while(|child| *child < ranks)
        .map(rank_at)
        .collect();

    TreeNode { parent, children }
}

/// The other ranks, starting after `rank`, so that they don't all turn to the same one first.
pub(super) fn others(rank: usize, ranks: usize) -> impl Iterator<Item = usize> + Clone + Send {
    (1..ranks).map(move |distance| (rank + distance) % ranks)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs all ranks in lock step. An element is the set of ranks summed into it, which must never
    /// overlap.
    fn simulate(ranks: usize, count: usize, schedule: impl Fn(usize) -> Vec<Step>) {
        let plans: Vec<_> = (0..ranks).map(schedule).collect();
        for plan in &plans {
            assert!(plan.is_sorted_by(|a, b| a.number < b.number));
        }

        let mut data: Vec<_> = (0..ranks).map(|rank| vec![1u64 << rank; count]).collect();
        for number in 0..2 * ranks as u32 + 2 {
            let before = data.clone();
            let at = |rank: usize| plans[rank].iter().find(|step| step.number == number);

            for (rank, step) in (0..ranks).filter_map(|rank| Some((rank, at(rank)?))) {
                let mirrored = |elements| {
                    Some(Transfer {
                        peer: rank,
                        elements,
                    })
                };
                if let Some(Transfer { peer, elements }) = step.send.clone() {
                    assert_eq!(at(peer).unwrap().receive, mirrored(elements));
                }

                let Some(Transfer { peer, elements }) = step.receive.clone() else {
                    continue;
                };
                assert_eq!(at(peer).unwrap().send, mirrored(elements.clone()));

                for index in elements {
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
            let mut reached = Vec::new();
            let mut next = vec![(None, root)];

            while let Some((sender, rank)) = next.pop() {
                let TreeNode { parent, children } = tree(rank, ranks, root);
                assert_eq!(parent, sender);
                reached.push(rank);
                next.extend(children.into_iter().map(|child| (Some(rank), child)));
            }

            reached.sort_unstable();
            assert_eq!(reached, Vec::from_iter(0..ranks));
        }
    }
}
