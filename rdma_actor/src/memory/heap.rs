//! Allocates buffers from a few large, sparse, shareable files.
//!
//! A peer maps each arena once, so buffers cost no descriptors. Freed pages wait in a bounded pool, since fresh ones
//! are slow; beyond it they are punched out of the file, which frees them in every process that maps it.
//! So is the part of the pool that goes unused for a while.

use std::{
    io,
    ops::Range,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, OnceLock},
};

use actix_mesh_runtime::ForkGuard;
use parking_lot::{Mutex, MutexGuard};

use super::{Mapping, Span, extents::Extents, punch, sealed_file};

pub(crate) const MAX_ARENAS: usize = 64;
const FIRST_ARENA: usize = 64 << 20;
const POOL: usize = 256 << 20;
const PAGE: usize = 4096;

struct Arena {
    file: OwnedFd,
    mapping: Mapping,
}

impl Arena {
    fn new(len: usize) -> io::Result<Self> {
        let file = sealed_file("actix-rdma-heap", len)?;
        Ok(Self {
            mapping: Mapping::of(&file)?,
            file,
        })
    }
}

#[derive(Default)]
struct Free {
    /// Resident, with old contents.
    pooled: Extents,
    /// Holes, which read as zeros.
    clean: Extents,
    /// The least that the pool has held since it was last trimmed.
    unused: usize,
    arenas: usize,
    in_use: usize,
}

pub(crate) struct Heap {
    arenas: [OnceLock<Arena>; MAX_ARENAS],
    free: Mutex<Free>,
    fork_guard: ForkGuard,
}

/// Zeroed memory that returns to its heap when dropped.
pub(crate) struct Block {
    heap: Arc<Heap>,
    addresses: Range<usize>,
}

impl Heap {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            arenas: [const { OnceLock::new() }; _],
            free: Mutex::default(),
            fork_guard: ForkGuard::new(),
        })
    }

    pub(super) fn alloc(self: &Arc<Self>, len: usize) -> io::Result<Block> {
        let align = if len >= 16 * PAGE { PAGE } else { 64 };
        let size = len.max(1).next_multiple_of(align);
        let mut free = self.free.lock();
        let (addresses, is_used) = match free.pooled.take(size, align) {
            Some(addresses) => (addresses, true),
            None => (self.take_clean(&mut free, size, align)?, false),
        };
        free.in_use += size;
        free.unused = free.unused.min(free.pooled.total());
        drop(free);
        let block = Block {
            heap: self.clone(),
            addresses,
        };
        if is_used {
            block.span().zero();
        }
        Ok(block)
    }

    fn take_clean(&self, free: &mut Free, size: usize, align: usize) -> io::Result<Range<usize>> {
        loop {
            if let Some(addresses) = free.clean.take(size, align) {
                return Ok(addresses);
            }
            let place = self
                .arenas
                .get(free.arenas)
                .ok_or_else(|| io::Error::other("the heap is too fragmented"))?;
            let needed = size.next_multiple_of(PAGE) + PAGE;
            let mut usable = (FIRST_ARENA << (2 * free.arenas).min(12)).max(needed);
            let Arena { file, mapping } = loop {
                // The spare page keeps the free ranges of neighbouring arenas from merging.
                match Arena::new(usable + PAGE) {
                    // A limit on address space may leave room for a smaller one.
                    Err(_) if usable > needed => {
                        usable = (usable / 2).next_multiple_of(PAGE).max(needed)
                    }
                    arena => break arena?,
                }
            };
            free.clean
                .insert(mapping.span().address()..mapping.span().address() + usable);
            free.arenas += 1;
            let _ = place.set(Arena { file, mapping });
        }
    }

    fn give_back(&self, addresses: Range<usize>) {
        let mut free = self.free.lock();
        free.in_use -= addresses.len();
        free.pooled.insert(addresses);
        while free.pooled.total() > POOL
            && let Some(surplus) = free.pooled.take_largest()
        {
            self.release(&mut free, surplus);
        }
        free.unused = free.unused.min(free.pooled.total());
    }

    /// Frees as much of the pool as nothing has needed since the last call.
    pub fn trim(&self) {
        let mut free = self.free.lock();
        let mut unused = free.unused;
        while unused > 0
            && let Some(range) = free.pooled.take_largest()
        {
            let cut = range.end - range.len().min(unused);
            unused -= range.end - cut;
            free.pooled.insert(range.start..cut);
            self.release(&mut free, cut..range.end);
        }
        free.unused = free.pooled.total();
    }

    fn release(&self, free: &mut MutexGuard<'_, Free>, range: Range<usize>) {
        // Punching a gigabyte takes a while, and the range is in neither set meanwhile.
        if MutexGuard::unlocked(free, || self.punch(&range)).is_ok() {
            // Pages that it shared with neighbouring holes can go now too.
            let merged = free.clean.insert(range);
            let _ = self.punch(&merged);
        }
    }

    fn punch(&self, addresses: &Range<usize>) -> io::Result<()> {
        let (arena, offset) = self
            .locate(addresses.start, addresses.len())
            .ok_or(io::ErrorKind::NotFound)?;
        let file = self.file(arena).ok_or(io::ErrorKind::NotFound)?;
        punch(file, offset..offset + addresses.len())
    }

    /// The arena that holds these addresses, and their offset in it. So any view of a buffer is recognised.
    pub fn locate(&self, address: usize, len: usize) -> Option<(usize, usize)> {
        self.arenas
            .iter()
            .map_while(OnceLock::get)
            .enumerate()
            .find_map(|(index, arena)| {
                let offset = address.checked_sub(arena.mapping.span().address())?;
                arena
                    .mapping
                    .span()
                    .get(offset, len)
                    .map(|_| (index, offset))
            })
    }

    pub fn file(&self, arena: usize) -> Option<BorrowedFd<'_>> {
        Some(self.arenas.get(arena)?.get()?.file.as_fd())
    }

    /// Bytes in live buffers, and in the pool.
    pub fn usage(&self) -> (usize, usize) {
        let free = self.free.lock();
        (free.in_use, free.pooled.total())
    }
}

impl Block {
    fn place(&self) -> (&Mapping, usize) {
        let found = self.heap.locate(self.addresses.start, self.addresses.len());
        found
            .and_then(|(arena, offset)| Some((&self.heap.arenas[arena].get()?.mapping, offset)))
            .expect("it came from there")
    }

    fn span(&self) -> Span<'_> {
        let (mapping, offset) = self.place();
        mapping.span().slice(offset, self.addresses.len())
    }

    pub fn start(&self) -> *mut u8 {
        let (mapping, offset) = self.place();
        mapping.start().wrapping_add(offset)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // A fork shares the pages with its parent, which still uses them.
        if !self.heap.fork_guard.is_forked() {
            self.heap.give_back(self.addresses.clone());
        }
    }
}
