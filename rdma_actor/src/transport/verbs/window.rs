//! The work requests queued for one path, and which of them to post and to signal. There is no I/O here.

use super::sys::WorkRequest;
use crate::Location;

/// Bytes in flight on a pair: 300 µs of a 400 Gb/s link, which covers waking up for a completion.
const BYTES: u64 = 16 << 20;

/// Part of a job: `len` bytes, from `offset` into it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub job: usize,
    pub offset: usize,
    pub len: usize,
}

#[derive(Clone, Copy)]
struct Entry {
    request: WorkRequest,
    /// The job and the offset into it. A flush has none.
    origin: Option<(usize, usize)>,
    /// The bytes of all earlier entries.
    before: u64,
}

/// A request to post.
pub struct Next<'a> {
    pub id: u64,
    pub request: &'a WorkRequest,
    pub signal: bool,
    /// Its local end is for the lane to fill in.
    pub is_flush: bool,
}

/// Entries complete in order, so one signalled completion stands for all before it.
#[derive(Clone, Default)]
pub struct Window {
    entries: Vec<Entry>,
    bytes: u64,
    posted: usize,
    signalled: usize,
    completed: usize,
    /// The last write, and where it goes, until a flush follows it.
    unflushed: Option<(WorkRequest, Location)>,
}

impl Window {
    /// Queues a request for the bytes at `offset` in `job`, whose remote memory is at `location`.
    #[inline]
    pub fn push(&mut self, request: WorkRequest, job: usize, offset: usize, location: Location) {
        if request.write {
            // A read flushes only the writes that took its way through the PCI tree.
            if self
                .unflushed
                .is_some_and(|(_, earlier)| earlier != location)
            {
                self.flush();
            }
            self.unflushed = Some((request, location));
        }
        self.append(request, Some((job, offset)));
    }

    /// A write completes when the other NIC has it, which may be before memory does. A read pushes all earlier
    /// writes ahead of it, so this queues one, of a byte that the last write reached.
    pub fn flush(&mut self) {
        if let Some((write, _)) = self.unflushed.take() {
            self.append(
                WorkRequest {
                    write: false,
                    len: 1,
                    ..write
                },
                None,
            );
        }
    }

    #[inline]
    fn append(&mut self, request: WorkRequest, origin: Option<(usize, usize)>) {
        self.entries.push(Entry {
            request,
            origin,
            before: self.bytes,
        });
        self.bytes += u64::from(request.len);
    }

    pub fn clear(&mut self) {
        self.entries.clear();
        self.unflushed = None;
        (self.bytes, self.posted, self.signalled, self.completed) = (0, 0, 0, 0);
    }

    /// Like `clone`, but into the memory that this one has.
    pub fn copy_from(&mut self, other: &Self) {
        let mut entries = std::mem::take(&mut self.entries);
        entries.clear();
        entries.extend_from_slice(&other.entries);
        *self = Self { entries, ..*other };
    }

    pub fn is_done(&self) -> bool {
        self.completed == self.entries.len()
    }

    pub fn has_progressed(&self) -> bool {
        self.completed > 0
    }

    pub fn has_posted(&self) -> bool {
        self.posted > 0
    }

    pub fn has_posted_a_write(&self) -> bool {
        self.entries[..self.posted]
            .iter()
            .any(|entry| entry.request.write)
    }

    fn bytes_before(&self, index: usize) -> u64 {
        self.entries
            .get(index)
            .map_or(self.bytes, |entry| entry.before)
    }

    pub fn bytes_in_flight(&self) -> u64 {
        self.bytes_before(self.posted) - self.bytes_before(self.completed)
    }

    /// The next request that fits in a send queue of `depth`.
    #[inline]
    pub fn next(&mut self, depth: usize) -> Option<Next<'_>> {
        let index = self.posted;
        let entry = self.entries.get(index)?;
        if index - self.completed >= depth
            || entry.before - self.entries[self.completed].before >= BYTES
        {
            return None;
        }
        self.posted += 1;
        // Signalling each quarter of the window refills it well before it runs dry.
        let signal = self.posted == self.entries.len()
            || self.posted - self.signalled >= depth / 4
            || entry.before + u64::from(entry.request.len) - self.entries[self.signalled].before
                >= BYTES / 4;
        if signal {
            self.signalled = self.posted;
        }
        Some(Next {
            id: index as u64,
            request: &entry.request,
            signal,
            is_flush: entry.origin.is_none(),
        })
    }

    pub fn complete(&mut self, id: u64) {
        self.completed = (id as usize + 1).clamp(self.completed, self.posted);
    }

    /// The job of request `id`. A flush counts with the write before it.
    pub fn job_of(&self, id: u64) -> Option<usize> {
        self.entries
            .iter()
            .take(id as usize + 1)
            .rev()
            .find_map(|entry| Some(entry.origin?.0))
    }

    /// The jobs that can't be called a success if the work ends here: those unfinished, and writes, for want of a flush.
    pub fn unconfirmed_jobs(&self) -> impl Iterator<Item = usize> {
        let doubtful = self
            .entries
            .iter()
            .enumerate()
            .filter(|(index, entry)| *index >= self.completed || entry.request.write);
        doubtful.filter_map(|(_, entry)| Some(entry.origin?.0))
    }

    /// What is not known to have completed.
    pub fn unfinished(&self) -> impl Iterator<Item = Span> {
        self.entries[self.completed..].iter().filter_map(|entry| {
            let (job, offset) = entry.origin?;
            Some(Span {
                job,
                offset,
                len: entry.request.len as usize,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_read_follows_the_last_write_to_each_place() {
        let mut window = Window::default();
        for (remote, location) in [
            (1, Location::Host),
            (2, Location::Host),
            (3, Location::Cuda(0)),
        ] {
            window.push(
                WorkRequest {
                    write: true,
                    len: 9,
                    local: 0,
                    lkey: 0,
                    remote,
                    rkey: 0,
                },
                0,
                0,
                location,
            );
        }
        window.flush();
        let posted = std::iter::from_fn(|| {
            window
                .next(64)
                .map(|next| (next.request.write, next.request.remote))
        });
        assert!(posted.eq([(true, 1), (true, 2), (false, 2), (true, 3), (false, 3)]));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_never_overfills_or_stalls(
            lens in prop::collection::vec(prop_oneof![1..64u32, 1..1u32 << 20, 1..1u32 << 26], 1..600),
            depth in 1..100usize,
        ) {
            let mut window = Window::default();
            for (job, &len) in lens.iter().enumerate() {
                window.push(WorkRequest { write: false, len, local: 0, lkey: 0, remote: 0, rkey: 0 }, job, 0, Location::Host);
            }
            let (mut posted, mut completed, mut signals) = (0, 0, VecDeque::new());
            while !window.is_done() {
                while let Some(Next { id, signal, .. }) = window.next(depth) {
                    prop_assert_eq!(id, posted);
                    posted += 1;
                    signals.extend(signal.then_some(id));
                    prop_assert!(posted - completed <= depth as u64);
                    prop_assert!(window.bytes_in_flight() < BYTES + u64::from(lens[id as usize]));
                }
                let id = signals.pop_front().expect("nothing would wake a full window");
                window.complete(id);
                completed = id + 1;
                prop_assert!(window.unfinished().map(|span| span.job).eq(completed as usize..lens.len()));
            }
        }
    }
}
