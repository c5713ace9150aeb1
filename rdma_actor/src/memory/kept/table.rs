//! The ranges whose registrations are kept, and the rules by which they go. It does no I/O.
//!
//! An entry is *idle* while no region holds it. An event removes any entry that it touches. The
//! bounds remove only idle ones, since the others are bounded by the user's regions.

use std::{
    collections::BTreeMap,
    mem,
    ops::Range,
    sync::{
        Arc, Once,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use rangemap::RangeMap;

use super::userfaultfd::Event;
use crate::memory::registrations::Attachments;

/// With this many entries, the older half of the idle ones goes.
const CAPACITY: usize = 1 << 15;

/// Memory that is freed into an allocator's own lists causes no event. This ends its registrations.
pub const IDLE_LIMIT: Duration = Duration::from_secs(60);

/// Each registration counts in full as locked memory. So the idle entries that overlap a new one
/// may cover it so many times, and by so many bytes more.
const OVERLAP: usize = 2;
const OVERLAP_SLACK: usize = 1 << 20;

/// `madvise` sends its event first, and nothing tells when it has then dropped the pages. So for
/// this long, what is registered there serves one op only. That is a margin, and no proof. It
/// matters only if an op starts on memory while `madvise` runs on it, which the manual forbids. An
/// allocator doesn't do that, since it hands out no memory that it is still dropping.
const DROPPING: Duration = Duration::from_secs(1);

/// A watched mapping doesn't merge with a new neighbour, and so takes one of `vm.max_map_count`,
/// which is 65,530 by default.
const MAX_MAPPINGS: usize = 4096;

/// What a registration is of. Keys are ordered by the power of two of their length first, so that
/// those which overlap a range are in one short run for each power.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    power: u32,
    start: usize,
    len: usize,
    writable: bool,
}

impl Key {
    pub fn new(start: usize, len: usize, writable: bool) -> Self {
        Self {
            power: len.ilog2(),
            start,
            len,
            writable,
        }
    }

    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.len
    }

    fn bytes_within(&self, range: &Range<usize>) -> usize {
        let end = range.end.min(self.start + self.len);
        end.saturating_sub(range.start.max(self.start))
    }
}

/// The registrations of one range, for as long as it has the same pages.
pub struct Entry {
    pub attachments: Attachments,
    /// The attempt to watch it, which comes before its first registration.
    pub watching: Once,
    is_stale: AtomicBool,
}

impl Entry {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            attachments: Attachments::default(),
            watching: Once::new(),
            is_stale: AtomicBool::new(false),
        })
    }

    /// Whether the range may have other pages by now.
    pub fn is_stale(&self) -> bool {
        self.is_stale.load(SeqCst)
    }
}

struct Listed {
    entry: Arc<Entry>,
    last_used: Instant,
}

impl Listed {
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.entry) == 1
    }
}

#[derive(Default)]
pub struct Table {
    entries: BTreeMap<Key, Listed>,
    /// How many entries were left when the table was last full.
    left_when_full: usize,
    /// The watched mappings, each with its start, which keeps neighbours apart.
    mappings: RangeMap<usize, usize>,
    /// Where `madvise` may still be dropping pages, and until when.
    dropping: RangeMap<usize, Instant>,
    /// What has been taken out. Deregistering is slow, so it is dropped outside the table's lock.
    removed: Vec<Arc<Entry>>,
}

impl Table {
    pub fn find(&mut self, key: &Key, now: Instant) -> Option<Arc<Entry>> {
        let listed = self.entries.get_mut(key)?;
        listed.last_used = now;
        Some(listed.entry.clone())
    }

    /// Lists an entry that has no registration yet, or marks it as stale from the start.
    pub fn insert(&mut self, key: Key, entry: &Arc<Entry>, now: Instant) {
        let range = key.range();
        if self.dropping.overlapping(&range).any(|(_, end)| now < *end) {
            entry.is_stale.store(true, SeqCst);
            return;
        }

        self.remove(&key);
        self.limit_overlap(&range);
        self.limit_count();

        let listed = Listed {
            entry: entry.clone(),
            last_used: now,
        };
        self.entries.insert(key, listed);
    }

    /// Undoes [`insert`](Self::insert), and leaves the entry to the regions that hold it.
    pub fn withdraw(&mut self, key: &Key, entry: &Arc<Entry>) {
        let listed = self.entries.get(key);
        if listed.is_some_and(|listed| Arc::ptr_eq(&listed.entry, entry)) {
            self.entries.remove(key);
        }
    }

    /// Whether a mapping may be watched.
    pub fn has_room_for(&self, pages: &Range<usize>) -> bool {
        self.mappings.len() < MAX_MAPPINGS || self.mappings.overlaps(pages)
    }

    pub fn add_mapping(&mut self, pages: Range<usize>) {
        self.mappings.insert(pages.clone(), pages.start);
    }

    pub fn apply(&mut self, event: Event, now: Instant) {
        if event.range.is_empty() {
            return;
        }
        for key in self.overlapping(&event.range) {
            self.remove(&key);
        }

        if event.stays_mapped {
            self.dropping.insert(event.range, now + DROPPING);
        } else {
            self.dropping.remove(event.range.clone());
            self.mappings.remove(event.range);
        }
    }

    /// Forgets what has had its time.
    pub fn expire(&mut self, now: Instant) {
        let dropping = mem::take(&mut self.dropping).into_iter();
        self.dropping = dropping.filter(|(_, end)| now < *end).collect();

        for (last_used, key) in self.idle_by_age(self.entries.keys().copied()) {
            if now.saturating_duration_since(last_used) >= IDLE_LIMIT {
                self.remove(&key);
            }
        }
    }

    pub fn take_removed(&mut self) -> Vec<Arc<Entry>> {
        mem::take(&mut self.removed)
    }

    /// No event reaches an entry that is not listed, so it is stale from now on.
    fn remove(&mut self, key: &Key) {
        if let Some(Listed { entry, .. }) = self.entries.remove(key) {
            entry.is_stale.store(true, SeqCst);
            self.removed.push(entry);
        }
    }

    fn limit_overlap(&mut self, range: &Range<usize>) {
        let idle = self.idle_by_age(self.overlapping(range));
        let mut covered: usize = idle.iter().map(|(_, key)| key.bytes_within(range)).sum();

        for (_, key) in idle {
            if covered <= OVERLAP * range.len() + OVERLAP_SLACK {
                return;
            }
            covered -= key.bytes_within(range);
            self.remove(&key);
        }
    }

    fn limit_count(&mut self) {
        // If most are held, the next pass is put off, so that each insertion pays little for it.
        if self.entries.len() < CAPACITY.max(self.left_when_full * 3 / 2) {
            return;
        }

        let idle = self.idle_by_age(self.entries.keys().copied());
        for (_, key) in &idle[..idle.len().saturating_sub(CAPACITY / 2)] {
            self.remove(key);
        }
        self.left_when_full = self.entries.len();
    }

    /// Those of `keys` whose entries are idle, each with its last use, and the oldest first.
    fn idle_by_age(&self, keys: impl IntoIterator<Item = Key>) -> Vec<(Instant, Key)> {
        let mut idle = Vec::new();
        for key in keys {
            let listed = &self.entries[&key];
            if listed.is_idle() {
                idle.push((listed.last_used, key));
            }
        }

        idle.sort_unstable();
        idle
    }

    fn overlapping(&self, range: &Range<usize>) -> Vec<Key> {
        let at = |power, start| Key {
            power,
            start,
            ..Key::default()
        };
        let mut found = Vec::new();
        let mut next_power = 0;

        while let Some((&Key { power, .. }, _)) = self.entries.range(at(next_power, 0)..).next() {
            let earliest = range.start.saturating_sub(2 << power);
            for (key, _) in self
                .entries
                .range(at(power, earliest)..at(power, range.end))
            {
                if key.bytes_within(range) > 0 {
                    found.push(*key);
                }
            }
            next_power = power + 1;
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// A table with a clock that moves a microsecond at each use.
    struct Rig {
        table: Table,
        now: Instant,
    }

    impl Rig {
        fn new() -> Self {
            Self {
                table: Table::default(),
                now: Instant::now(),
            }
        }

        fn insert(&mut self, start: usize, len: usize) -> Arc<Entry> {
            let entry = Entry::new();
            self.now += Duration::from_micros(1);
            self.table
                .insert(Key::new(start, len, true), &entry, self.now);
            entry
        }

        fn has(&mut self, start: usize, len: usize) -> bool {
            self.now += Duration::from_micros(1);
            let key = Key::new(start, len, true);
            self.table.find(&key, self.now).is_some()
        }

        fn apply(&mut self, range: Range<usize>, stays_mapped: bool) {
            let event = Event {
                range,
                stays_mapped,
            };
            self.table.apply(event, self.now);
        }
    }

    #[test]
    fn an_event_ends_exactly_the_entries_that_it_touches() {
        for _ in 0..200 {
            let mut rig = Rig::new();
            let mut entries = Vec::new();
            for start in 0..100 {
                let len = fastrand::usize(1..=1 << fastrand::u32(0..8));
                entries.push((start..start + len, rig.insert(start, len)));
            }

            let start = fastrand::usize(0..150);
            let end = start + fastrand::usize(1..20);
            rig.apply(start..end, false);

            for (range, entry) in entries {
                let is_touched = range.start < end && start < range.end;
                assert_eq!(entry.is_stale(), is_touched);
                assert_eq!(rig.has(range.start, range.len()), !is_touched);
            }
        }
    }

    #[test]
    fn nothing_is_kept_where_pages_may_still_be_dropped() {
        let mut rig = Rig::new();
        rig.apply(0..8192, true);
        assert!(rig.insert(8000, 1000).is_stale() && !rig.has(8000, 1000));
        assert!(!rig.insert(8192, 1000).is_stale());

        rig.apply(0..4096, false);
        assert!(!rig.insert(0, 1000).is_stale());

        rig.now += DROPPING;
        assert!(!rig.insert(8000, 1000).is_stale());
    }

    #[test]
    fn the_count_is_bounded_and_the_busy_and_the_held_stay() {
        let mut rig = Rig::new();
        let held = rig.insert(0, 1);
        rig.insert(1, 1);

        for start in 2..2 * CAPACITY {
            rig.insert(start, 1);
            assert!(rig.has(1, 1) && rig.table.entries.len() <= CAPACITY);
        }
        assert!(!held.is_stale() && !rig.has(2, 1));
    }

    #[test]
    fn a_range_is_covered_only_a_few_times() {
        let mut rig = Rig::new();
        for mibs in 1..=100 {
            rig.insert(0, mibs * MIB);
        }

        let kept: Vec<_> = (1..=100).filter(|mibs| rig.has(0, mibs * MIB)).collect();
        assert_eq!(kept, [98, 99, 100]);
    }

    #[test]
    fn an_idle_entry_expires() {
        let mut rig = Rig::new();
        let held = rig.insert(0, 1);
        rig.insert(1, 1);
        rig.insert(2, 1);

        rig.now += IDLE_LIMIT;
        assert!(rig.has(2, 1));
        rig.table.expire(rig.now);
        assert!(!held.is_stale() && !rig.has(1, 1) && rig.has(2, 1));
    }

    #[test]
    fn only_so_many_mappings_are_watched() {
        let mut rig = Rig::new();
        for start in 0..MAX_MAPPINGS {
            rig.table.add_mapping(start..start + 1);
        }

        let another = MAX_MAPPINGS..MAX_MAPPINGS + 1;
        assert!(rig.table.has_room_for(&(0..1)) && !rig.table.has_room_for(&another));
        rig.apply(0..1, false);
        assert!(rig.table.has_room_for(&another));
    }
}
