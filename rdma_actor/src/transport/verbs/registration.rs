//! Registers a region with a rail. Owners and requesters both do it here.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::AsFd,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use actix_mesh_runtime::ForkGuard;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::sys::{Domain, MemoryRegion, abi};
use crate::{Region, memory::DeviceMemory};

/// What peers may do with registered memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Rights {
    None,
    Read,
    ReadWrite,
}

/// How work requests name registered memory: by local keys if peers have no rights, else by remote ones.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Keys {
    iova: u64,
    /// Each key covers 2 to this power bytes.
    piece_bits: u8,
    keys: SmallVec<[u32; 2]>,
}

impl Keys {
    /// The address and key of the byte at `offset`, and how many bytes that key reaches from there.
    #[inline]
    pub fn locate(&self, offset: usize) -> (u64, u32, usize) {
        let piece = offset >> self.piece_bits;
        (
            self.iova + offset as u64,
            self.keys[piece],
            ((piece + 1) << self.piece_bits) - offset,
        )
    }
}

/// Registered memory. One with remote rights keeps its memory alive; any other is tied to that memory's owner.
pub struct Registration {
    pub keys: Keys,
    pieces: Vec<MemoryRegion>,
    exposed: Option<Region>,
    counter: Option<Arc<AtomicUsize>>,
    fork_guard: ForkGuard,
}

impl Registration {
    /// Registers exactly `region`, in pieces of `piece` bytes, a power of two.
    pub fn new(
        domain: &Arc<Domain>,
        piece: u64,
        region: &Region,
        rights: Rights,
    ) -> io::Result<Self> {
        let access = match rights {
            Rights::None if region.is_writable() => abi::ACCESS_LOCAL_WRITE,
            Rights::None => 0,
            Rights::Read => abi::ACCESS_REMOTE_READ,
            Rights::ReadWrite => {
                abi::ACCESS_LOCAL_WRITE | abi::ACCESS_REMOTE_READ | abi::ACCESS_REMOTE_WRITE
            }
        };
        let address = region.as_ptr().addr();
        // NICs reuse keys, so a random address keeps a stale key from reaching a newer region. The low bits are
        // kept, for the NIC to map huge pages whole.
        let random = getrandom::u32().map_err(|error| io::Error::other(error.to_string()))?;
        let iova = u64::from(random) << 30 | address as u64 & ((1 << 30) - 1);
        let pieces = (0..region.len()).step_by(piece as usize).map(|offset| {
            let len = (region.len() - offset).min(piece as usize);
            // SAFETY: with remote rights, the region is kept until its pieces are closed. Only exposures are given
            // those rights, and only writable ones, which lend no references, are given write rights.
            unsafe {
                register(
                    domain,
                    region.device(),
                    address + offset,
                    len,
                    iova + offset as u64,
                    access,
                )
            }
        });
        let pieces = pieces.collect::<io::Result<Vec<_>>>()?;
        let keys = pieces
            .iter()
            .map(|piece| {
                if rights == Rights::None {
                    piece.lkey
                } else {
                    piece.rkey
                }
            })
            .collect();
        Ok(Self {
            keys: Keys {
                iova,
                piece_bits: piece.ilog2() as u8,
                keys,
            },
            pieces,
            exposed: (rights != Rights::None).then(|| region.clone()),
            counter: None,
            fork_guard: ForkGuard::new(),
        })
    }

    /// Counts it in `counter` for as long as it lives.
    pub fn counted(mut self, counter: &Arc<AtomicUsize>) -> Self {
        counter.fetch_add(1, Relaxed);
        self.counter = Some(counter.clone());
        self
    }

    /// Deregisters. If a device fails to, the memory is never freed.
    pub fn close(&mut self) -> io::Result<()> {
        let closed = self
            .pieces
            .drain(..)
            .try_for_each(|mut piece| piece.close());
        closed.inspect_err(|_| std::mem::forget(self.exposed.take()))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // A fork shares the device's descriptor, and would deregister its parent's memory.
        if self.fork_guard.is_forked() {
            std::mem::forget(std::mem::take(&mut self.pieces));
        }
        _ = self.close();
        self.counter
            .iter()
            .for_each(|counter| _ = counter.fetch_sub(1, Relaxed));
    }
}

/// Registers host memory, or device memory as a dmabuf or else as peer memory.
///
/// # Safety
/// As for [`Domain::register`].
unsafe fn register(
    domain: &Arc<Domain>,
    device: Option<&dyn DeviceMemory>,
    address: usize,
    len: usize,
    iova: u64,
    access: u32,
) -> io::Result<MemoryRegion> {
    // SAFETY: the caller's promise.
    let by_address = || unsafe { domain.register(address, len, iova, access) };
    let Some(device) = device else {
        return by_address();
    };
    device.prepare_for_nic().map_err(io::Error::other)?;
    let by_dmabuf = device
        .export_dmabuf(address, len)
        .map_err(io::Error::other)
        .and_then(|dmabuf| {
            // SAFETY: as above. The region keeps the dmabuf, so its descriptor may close.
            unsafe {
                domain.register_dmabuf(dmabuf.fd.as_fd(), dmabuf.offset, dmabuf.len, iova, access)
            }
        });
    by_dmabuf.or_else(|first| {
        let cure = "GPUDirect needs NVIDIA's open kernel modules or nvidia-peermem";
        by_address().map_err(|second| {
            io::Error::other(format!(
                "as a dmabuf, {first}; as peer memory, {second}; {cure}"
            ))
        })
    })
}

/// Whether an error may come from the limit on locked memory.
pub fn is_exhaustion(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM))
}

/// Words a device's refusal to `act`, with the cure if it has one.
pub fn explain(rail: &str, act: &str, error: &io::Error) -> String {
    match getrlimit(Resource::Memlock)
        .current
        .filter(|_| is_exhaustion(error))
    {
        Some(limit) => format!(
            "{rail} can't {act} under the locked-memory limit of {} KiB; raise it with `ulimit -l unlimited`, \
             `memlock` in /etc/security/limits.conf, or Docker's `--ulimit memlock=-1`",
            limit >> 10
        ),
        None => format!("{rail} can't {act}: {error}"),
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::sys::recording::{ACCEPTS, CALLS, Call, domain},
        *,
    };
    use crate::cuda::DeviceBuffer;

    const READ_WRITE: u32 =
        abi::ACCESS_LOCAL_WRITE | abi::ACCESS_REMOTE_READ | abi::ACCESS_REMOTE_WRITE;

    fn register(
        region: &Region,
        piece: u64,
        rights: Rights,
    ) -> (io::Result<Registration>, Vec<Call>) {
        (
            Registration::new(&domain(), piece, region, rights),
            CALLS.take(),
        )
    }

    #[test]
    fn exactly_the_region_is_registered_in_pieces_at_a_random_address() {
        let region = Region::from(vec![1; 20_000]).slice(100..10_100).unwrap();
        let (address, (made, calls)) = (
            region.as_ptr() as u64,
            register(&region, 4096, Rights::Read),
        );
        let (keys, iova) = (made.unwrap().keys.clone(), calls[0].iova);
        let found: Vec<_> = calls
            .iter()
            .map(|call| (call.start - address, call.iova - iova, call.len))
            .collect();
        assert_eq!(
            found,
            [(0, 0, 4096), (4096, 4096, 4096), (8192, 8192, 1808)]
        );
        assert!(
            iova % (1 << 30) == address % (1 << 30)
                && calls
                    .iter()
                    .all(|call| call.access == abi::ACCESS_REMOTE_READ)
        );
        assert_eq!(keys.locate(5000), (iova + 5000, 2, 3192));

        for (rights, access) in [
            (Rights::None, abi::ACCESS_LOCAL_WRITE),
            (Rights::ReadWrite, READ_WRITE),
        ] {
            let call = register(&region, 1 << 30, rights).1.remove(0);
            assert!(call.access == access && call.iova != iova, "{call:?}");
        }
    }

    #[test]
    fn device_memory_is_tried_as_a_dmabuf_and_then_as_peer_memory() {
        let driver = cuda_stand_in::StandIn::load();
        let region = Region::from(DeviceBuffer::zeroed(0, 1 << 20).unwrap())
            .slice(5000..25_000)
            .unwrap();
        let (address, page) = (region.as_ptr() as u64, rustix::param::page_size() as u64);
        let ways = |calls: &[Call]| {
            calls
                .iter()
                .map(|call| (call.dmabuf.is_some(), call.start))
                .collect::<Vec<_>>()
        };
        let (dmabuf, peer_memory) = ((true, address % page), (false, address));

        let (made, calls) = register(&region, 1 << 30, Rights::ReadWrite);
        assert!(made.is_ok() && ways(&calls) == [dmabuf], "{calls:?}");
        assert_eq!(
            (calls[0].len, calls[0].iova % page, calls[0].access),
            (20_000, address % page, READ_WRITE)
        );
        let exported = rustix::fs::fstat(calls[0].dmabuf.as_ref().unwrap())
            .unwrap()
            .st_size;
        assert_eq!(
            exported as u64,
            (address % page + 20_000).next_multiple_of(page)
        );

        driver.fail("cuMemGetHandleForAddressRange", 0, 1);
        let (made, calls) = register(&region, 1 << 30, Rights::Read);
        assert!(made.is_ok() && ways(&calls) == [peer_memory], "{calls:?}");
        for takes_peer_memory in [true, false] {
            ACCEPTS.set((false, takes_peer_memory));
            let (made, calls) = register(&region, 1 << 30, Rights::Read);
            assert_eq!(ways(&calls), [dmabuf, peer_memory]);
            assert_eq!(
                made.err()
                    .is_some_and(|error| error.to_string().contains("nvidia-peermem")),
                !takes_peer_memory
            );
        }
    }
}
