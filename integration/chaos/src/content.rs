//! What memory holds: windows into one run of random bytes, so that filling and checking cost only
//! a copy.

use std::sync::LazyLock;

use actix_mesh_integration::data::random;
use actix_rdma::Region;

/// The longest memory. It is no multiple of a page or a chunk.
pub const LARGEST: usize = (5 << 20) + 4321;
/// How many different windows there are.
const WINDOWS: u64 = 1_000_003;
/// What is compared at a time.
const STEP: usize = 64 << 10;

static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| random(LARGEST + WINDOWS as usize, 1));

/// Seeds that differ by less than a million give bytes that differ nearly everywhere.
pub fn bytes(seed: u64, len: usize) -> &'static [u8] {
    &BYTES[(seed % WINDOWS) as usize..][..len]
}

pub fn fill(region: &Region, seed: u64) {
    region
        .write_at(0, bytes(seed, region.len()))
        .expect("the region is writable");
}

/// The first offset at which the region doesn't hold the seed's bytes from `start` on.
pub fn first_wrong(region: &Region, seed: u64, start: usize) -> Option<usize> {
    let expected = &bytes(seed, start + region.len())[start..];
    let mut buffer = vec![0; region.len().min(STEP)];

    for (offset, expected) in (0..).step_by(STEP).zip(expected.chunks(STEP)) {
        let found = &mut buffer[..expected.len()];
        region
            .read_at(offset, found)
            .expect("the range is within the region");

        if found != expected {
            let within = found.iter().zip(expected).position(|(a, b)| a != b);
            return within.map(|within| offset + within);
        }
    }
    None
}
