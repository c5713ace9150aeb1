//! A set of free address ranges that merges neighbours and hands out the best fit.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

#[derive(Default)]
pub(super) struct Extents {
    ends: BTreeMap<usize, usize>,
    by_len: BTreeSet<(usize, usize)>,
    total: usize,
}

impl Extents {
    pub fn total(&self) -> usize {
        self.total
    }

    fn remove(&mut self, start: usize) -> Option<Range<usize>> {
        let range = start..self.ends.remove(&start)?;
        self.by_len.remove(&(range.len(), start));
        self.total -= range.len();
        Some(range)
    }

    /// Returns the range that `range` became part of.
    pub fn insert(&mut self, mut range: Range<usize>) -> Range<usize> {
        if range.is_empty() {
            return range;
        }
        let before = self
            .ends
            .range(..range.start)
            .next_back()
            .filter(|(_, end)| **end == range.start);
        if let Some(before) = before
            .map(|(start, _)| *start)
            .and_then(|start| self.remove(start))
        {
            range.start = before.start;
        }
        if let Some(after) = self.remove(range.end) {
            range.end = after.end;
        }
        self.ends.insert(range.start, range.end);
        self.by_len.insert((range.len(), range.start));
        self.total += range.len();
        range
    }

    pub fn take(&mut self, len: usize, align: usize) -> Option<Range<usize>> {
        let fits =
            |(size, start): &&(usize, usize)| start.next_multiple_of(align) + len <= start + size;
        // The tightest few may be spoilt by alignment; any that is larger by `align` is not.
        let tight = self.by_len.range((len, 0)..).take(8).find(fits);
        let (_, start) = *tight.or_else(|| self.by_len.range((len + align, 0)..).next())?;
        let (free, start) = (self.remove(start)?, start.next_multiple_of(align));
        self.insert(free.start..start);
        self.insert(start + len..free.end);
        Some(start..start + len)
    }

    pub fn take_largest(&mut self) -> Option<Range<usize>> {
        self.remove(self.by_len.last()?.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_never_overlap_and_merge_back() {
        let (mut random, mut free, mut taken) = (
            fastrand::Rng::with_seed(1),
            Extents::default(),
            Vec::<Range<usize>>::new(),
        );
        free.insert(64..1 << 22);
        for _ in 0..5000 {
            let align = [64, 4096][random.usize(..2)];
            match free.take(64 * random.usize(1..400), align) {
                Some(block) => {
                    assert!(
                        block.start % align == 0
                            && taken
                                .iter()
                                .all(|old| old.end <= block.start || block.end <= old.start)
                    );
                    taken.push(block);
                }
                None => (0..50)
                    .for_each(|_| _ = free.insert(taken.swap_remove(random.usize(..taken.len())))),
            }
        }
        taken.into_iter().for_each(|block| _ = free.insert(block));
        assert_eq!((free.take_largest(), free.total()), (Some(64..1 << 22), 0));
    }
}
