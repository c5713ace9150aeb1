//! What memory holds: windows into one run of random bytes, so that filling and checking cost only a copy.

use std::sync::LazyLock;

use actix_mesh_integration::data::random;
use actix_rdma::Region;

/// The longest memory. It is no multiple of a page or a chunk.
pub const LARGEST: usize = (5 << 20) + 4321;
const WINDOWS: u64 = 1_000_003;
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
    let mut found = vec![0; region.len().min(STEP)];
    bytes(seed, start + region.len())[start..]
        .chunks(STEP)
        .enumerate()
        .find_map(|(index, expected)| {
            let found = &mut found[..expected.len()];
            region
                .read_at(index * STEP, found)
                .expect("the range is within the region");
            if found == expected {
                return None;
            }
            found
                .iter()
                .zip(expected)
                .position(|(found, expected)| found != expected)
                .map(|at| index * STEP + at)
        })
}
