//! A set of free address ranges that merges neighbours and hands out the best fit.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

/// How many of the tightest ranges are tried before a roomier one is taken.
const TIGHT_TRIES: usize = 8;

/// A free range. These sort by length first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Extent {
    len: usize,
    start: usize,
}

impl Extent {
    fn of(range: &Range<usize>) -> Self {
        Self {
            len: range.len(),
            start: range.start,
        }
    }

    fn fits(&self, len: usize, align: usize) -> bool {
        self.start.next_multiple_of(align) + len <= self.start + self.len
    }
}

/// Both indexes hold the same ranges, of which none is empty and no two touch.
#[derive(Default)]
pub(super) struct Extents {
    end_by_start: BTreeMap<usize, usize>,
    by_len: BTreeSet<Extent>,
    total: usize,
}

impl Extents {
    /// The bytes in all of its ranges.
    pub fn total(&self) -> usize {
        self.total
    }

    /// Adds a range, and returns the one that it became part of.
    pub fn insert(&mut self, mut range: Range<usize>) -> Range<usize> {
        if range.is_empty() {
            return range;
        }

        if let Some((&start, &end)) = self.end_by_start.range(..range.start).next_back()
            && end == range.start
        {
            self.remove(start);
            range.start = start;
        }
        if let Some(after) = self.remove(range.end) {
            range.end = after.end;
        }

        self.end_by_start.insert(range.start, range.end);
        self.by_len.insert(Extent::of(&range));
        self.total += range.len();
        range
    }

    /// Cuts `len` aligned bytes out of the range that fits them best.
    pub fn take(&mut self, len: usize, align: usize) -> Option<Range<usize>> {
        let best = self.best_fit(len, align)?;
        let free = self.remove(best.start)?;

        let start = free.start.next_multiple_of(align);
        let end = start + len;
        self.insert(free.start..start);
        self.insert(end..free.end);
        Some(start..end)
    }

    pub fn take_largest(&mut self) -> Option<Range<usize>> {
        self.remove(self.by_len.last()?.start)
    }

    fn best_fit(&self, len: usize, align: usize) -> Option<Extent> {
        let at_least = |len| self.by_len.range(Extent { len, start: 0 }..).copied();

        // The tightest few may be spoilt by alignment. Any that is longer by `align` is not.
        let mut tightest = at_least(len).take(TIGHT_TRIES);
        match tightest.find(|extent| extent.fits(len, align)) {
            Some(extent) => Some(extent),
            None => at_least(len + align).next(),
        }
    }

    /// Takes out the range that begins at `start`, if there is one.
    fn remove(&mut self, start: usize) -> Option<Range<usize>> {
        let range = start..self.end_by_start.remove(&start)?;
        self.by_len.remove(&Extent::of(&range));
        self.total -= range.len();
        Some(range)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_never_overlap_and_merge_back() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut taken = Vec::<Range<usize>>::new();
        let mut free = Extents::default();
        free.insert(64..1 << 22);

        for _ in 0..5000 {
            let align = [64, 4096][random.usize(..2)];
            let Some(block) = free.take(64 * random.usize(1..400), align) else {
                for _ in 0..50 {
                    free.insert(taken.swap_remove(random.usize(..taken.len())));
                }
                continue;
            };

            let is_apart = |old: &Range<usize>| old.end <= block.start || block.end <= old.start;
            assert_eq!(block.start % align, 0);
            assert!(taken.iter().all(is_apart));
            taken.push(block);
        }

        for block in taken {
            free.insert(block);
        }
        assert_eq!(free.take_largest(), Some(64..1 << 22));
        assert_eq!(free.total(), 0);
    }
}
