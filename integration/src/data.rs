//! Random contents, and the kinds of memory that hold them.

use actix_rdma::{RdmaClient, Region, cuda::DeviceBuffer};
use cudarc::driver::CudaContext;
use serde::{Deserialize, Serialize};

/// What is copied into or out of a region at a time.
const STEP: usize = 1 << 20;

/// `len` bytes that depend only on `seed`.
pub fn random(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Gives a region the bytes of [`random`].
pub fn fill(region: &Region, seed: u64) {
    let mut generator = fastrand::Rng::with_seed(seed);
    let mut bytes = vec![0; region.len().min(STEP)];

    for start in (0..region.len()).step_by(STEP) {
        let bytes = &mut bytes[..STEP.min(region.len() - start)];
        generator.fill(bytes);
        region
            .write_at(start, bytes)
            .expect("the region is writable");
    }
}

/// The CRC-32 of a region's bytes.
pub fn checksum(region: &Region) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    let mut bytes = vec![0; region.len().min(STEP)];

    for start in (0..region.len()).step_by(STEP) {
        let bytes = &mut bytes[..STEP.min(region.len() - start)];
        region
            .read_at(start, bytes)
            .expect("the range is within the region");
        hasher.update(bytes);
    }

    hasher.finalize()
}

/// Where memory comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// From `alloc`.
    Allocated,
    /// From the process's ordinary heap.
    Foreign,
    /// A `DeviceBuffer` on this GPU.
    Cuda(u32),
    /// A cudarc slice on this GPU, which is stream-ordered memory.
    Cudarc(usize),
}

impl Kind {
    /// Memory of this kind, holding the bytes of [`random`].
    pub fn make(self, rdma: &RdmaClient, len: usize, seed: u64) -> Region {
        let region = match self {
            Self::Allocated => rdma.alloc(len).expect("there is memory").into(),
            Self::Foreign => Region::from(vec![0; len]),
            Self::Cuda(gpu) => DeviceBuffer::zeroed(gpu, len)
                .expect("there is such a GPU")
                .into(),
            Self::Cudarc(gpu) => {
                let stream = CudaContext::new(gpu)
                    .and_then(|context| context.new_stream())
                    .expect("there is such a GPU");
                let slice = stream
                    .alloc_zeros::<u8>(len.max(1))
                    .expect("there is memory");

                let whole = Region::try_from(slice).expect("the driver knows it");
                whole
                    .synchronize()
                    .and_then(|()| whole.slice(..len))
                    .expect("the GPU works")
            }
        };

        fill(&region, seed);
        region
    }
}
