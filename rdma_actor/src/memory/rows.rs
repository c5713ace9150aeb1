//! Copies of a matrix's rows between regions, which may convert each element on the way.
//!
//! Elements pass through the processor's registers or the stack, a block at a time. Only there does
//! Rust code see them, so a race is as harmless as it is in `raw_copy.rs`.
#![allow(unsafe_code)]

use std::ops::Range;

use super::span::Span;
use crate::Error;

/// How many elements are converted at once. Whatever their size, they fill whole cache lines.
const BLOCK: usize = 64;

/// The same rows in two regions.
#[derive(Debug, Clone, Copy)]
pub struct Rows {
    /// How many there are.
    pub count: usize,
    /// The elements in each. In a copy that converts nothing, those are bytes.
    pub len: usize,
    /// Where they are in the source.
    pub from: Pitched,
    /// Where they go in the destination.
    pub to: Pitched,
}

/// Where [`Rows`] lie in one region.
#[derive(Debug, Clone, Copy)]
pub struct Pitched {
    /// The byte at which the first starts.
    pub offset: usize,
    /// The bytes from the start of one to the start of the next.
    pub pitch: usize,
}

/// Turns elements of `FROM` bytes into elements of `TO` bytes.
///
/// Write it as a plain loop with `#[inline(always)]`, and it is compiled to the processor's vector
/// instructions. A closure would not do, since nothing can force one to be inlined.
pub trait Conversion<const FROM: usize, const TO: usize> {
    /// Fills `to` from as many elements, at most 64. It must not use regions or exposures, which
    /// may be waiting for this very copy.
    fn convert(&self, from: &[[u8; FROM]], to: &mut [[u8; TO]]);
}

pub(super) struct Unchanged;

impl Conversion<1, 1> for Unchanged {
    #[inline(always)]
    fn convert(&self, from: &[[u8; 1]], to: &mut [[u8; 1]]) {
        to.copy_from_slice(from);
    }
}

/// What rows can be copied from: a [`Region`](crate::Region) of host memory, or a
/// [`Mapped`](crate::Mapped) exposure.
#[expect(private_bounds, reason = "that seals it")]
pub trait RowSource: Lend {}

pub(crate) trait Lend {
    /// Shows `read` a range of host memory, of which it reads so many bytes.
    fn lend(
        &self,
        range: Range<usize>,
        bytes_read: usize,
        read: &mut dyn FnMut(Span<'_>),
    ) -> Result<(), Error>;
}

impl Rows {
    /// The bytes from the start of the first to the end of the last, at the end that is `pitched`
    /// and has elements of `width` bytes. If that overflows, it is more than any region has.
    pub(super) fn extent(&self, pitched: Pitched, width: usize) -> usize {
        match self.count.checked_sub(1) {
            None => 0,
            Some(before_last) => before_last
                .saturating_mul(pitched.pitch)
                .saturating_add(self.len.saturating_mul(width)),
        }
    }
}

/// Converts `rows`, whose first starts where each of the two spans does. Both are host memory.
pub(super) fn convert<const FROM: usize, const TO: usize>(
    to: Span<'_>,
    from: Span<'_>,
    rows: Rows,
    conversion: &impl Conversion<FROM, TO>,
) {
    assert!(to.is_writable());

    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
        // SAFETY: the processor has both.
        return unsafe { avx2::stream_rows(to, from, rows, conversion) };
    }

    for row in 0..rows.count {
        let (to, from) = row_of::<FROM, TO>(to, from, rows, row);
        convert_in_cache(to, from, conversion);
    }
}

/// One row, in the destination and in the source.
#[inline]
fn row_of<'a, const FROM: usize, const TO: usize>(
    to: Span<'a>,
    from: Span<'a>,
    rows: Rows,
    row: usize,
) -> (Span<'a>, Span<'a>) {
    (
        to.slice(row * rows.to.pitch, rows.len * TO),
        from.slice(row * rows.from.pitch, rows.len * FROM),
    )
}

/// Converts any number of elements at any alignment, with ordinary stores.
fn convert_in_cache<const FROM: usize, const TO: usize>(
    to: Span<'_>,
    from: Span<'_>,
    conversion: &impl Conversion<FROM, TO>,
) {
    let len = to.len() / TO;

    for start in (0..len).step_by(BLOCK) {
        let count = BLOCK.min(len - start);
        let input = &mut [[0; FROM]; BLOCK][..count];
        let output = &mut [[0; TO]; BLOCK][..count];

        Span::from(input.as_flattened_mut()).copy_from(from.slice(start * FROM, count * FROM));
        conversion.convert(input, output);
        to.slice(start * TO, count * TO)
            .copy_from(output.as_flattened().into());
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch, _mm_sfence};

    use super::{BLOCK, Conversion, Rows, Span, convert_in_cache, row_of};
    use crate::memory::raw_copy;

    const CACHE_LINE: usize = 64;
    /// Where rows are shorter than this, the prefetch runs about this far ahead, in later rows.
    const LOOKAHEAD: usize = 8 << 10;

    /// Streamed stores are not ordered with the store that will announce them, until this is
    /// dropped.
    struct Fence;

    impl Drop for Fence {
        fn drop(&mut self) {
            // SAFETY: every x86-64 processor has SSE.
            unsafe { _mm_sfence() };
        }
    }

    /// Like [`super::convert`], with stores that bypass the cache. The conversion is inlined here,
    /// and so is compiled to use AVX2 and F16C as well.
    #[target_feature(enable = "avx2,f16c")]
    pub fn stream_rows<const FROM: usize, const TO: usize>(
        to: Span<'_>,
        from: Span<'_>,
        rows: Rows,
        conversion: &impl Conversion<FROM, TO>,
    ) {
        let _fence = Fence;
        let rows_ahead = LOOKAHEAD / rows.len.saturating_mul(FROM).max(1);
        let ahead = rows_ahead.wrapping_mul(rows.from.pitch);

        for row in 0..rows.count {
            let (to, from) = row_of::<FROM, TO>(to, from, rows, row);

            // Only whole cache lines can be streamed.
            let misalignment = to.address().wrapping_neg() % CACHE_LINE;
            let head = if misalignment.is_multiple_of(TO) {
                rows.len.min(misalignment / TO)
            } else {
                rows.len
            };
            let tail = head + (rows.len - head) / BLOCK * BLOCK;

            for start in (head..tail).step_by(BLOCK) {
                let source = from.slice(start * FROM, BLOCK * FROM).as_ptr();
                let dest = to.slice(start * TO, BLOCK * TO).as_ptr();

                let mut input = [[0; FROM]; BLOCK];
                let lines = input.as_flattened_mut().as_chunks_mut().0;
                for (index, line) in lines.iter_mut().enumerate() {
                    let source = source.wrapping_add(index * CACHE_LINE);
                    let later = match rows_ahead {
                        0 => source.map_addr(raw_copy::prefetched_with),
                        _ => source.wrapping_add(ahead),
                    };
                    _mm_prefetch::<_MM_HINT_T1>(later.cast());

                    // SAFETY: the line is within a span, whose bytes no reference conflicts with.
                    *line = unsafe { raw_copy::load_line(source) };
                }

                let mut output = [[0; TO]; BLOCK];
                conversion.convert(&input, &mut output);

                for (index, line) in output.as_flattened().as_chunks().0.iter().enumerate() {
                    // SAFETY: as above, and the span is writable. The line is aligned, since the
                    // head was left out. The fence follows, and nothing reads it before.
                    unsafe { raw_copy::stream_line(dest.wrapping_add(index * CACHE_LINE), *line) };
                }
            }

            if head > 0 {
                convert_in_cache(to.slice(0, head * TO), from, conversion);
            }
            if tail < rows.len {
                convert_in_cache(to.skip(tail * TO), from.skip(tail * FROM), conversion);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ErrorKind, Region};

    struct FirstHalves;

    impl Conversion<4, 2> for FirstHalves {
        fn convert(&self, from: &[[u8; 4]], to: &mut [[u8; 2]]) {
            for (to, from) in to.iter_mut().zip(from) {
                *to = [from[0], from[1]];
            }
        }
    }

    #[test]
    fn rows_of_any_length_and_alignment_arrive_and_the_gaps_stay() {
        let mut random = fastrand::Rng::with_seed(17);

        for _ in 0..300 {
            let converts = random.bool();
            let (from_width, to_width) = if converts { (4, 2) } else { (1, 1) };
            let len = random.usize(..10_000) >> random.usize(..8);
            let count = random.usize(..5);
            let mut pitched = |width| Pitched {
                offset: random.usize(..100),
                pitch: len * width + random.usize(..100),
            };
            let from = pitched(from_width);
            let to = pitched(to_width);
            let rows = Rows {
                count,
                len,
                from,
                to,
            };

            let mut noise = |end: Pitched| {
                Vec::from_iter((0..end.offset + count * end.pitch).map(|_| random.u8(..)))
            };
            let source = noise(from);
            let mut expected = noise(to);
            let dest = Region::from(expected.clone());

            for (row, element) in (0..count).flat_map(|row| (0..len).map(move |at| (row, at))) {
                let from = from.offset + row * from.pitch + element * from_width;
                let to = to.offset + row * to.pitch + element * to_width;
                expected[to..][..to_width].copy_from_slice(&source[from..][..to_width]);
            }

            if converts {
                dest.convert_rows_from(&Region::from(source), rows, &FirstHalves)
            } else {
                dest.copy_rows_from(&Region::from(source), rows)
            }
            .unwrap();
            assert!(dest.to_vec().unwrap() == expected, "{rows:?}");
        }
    }

    #[test]
    fn rows_past_either_end_are_refused() {
        let region = || Region::from(vec![0; 100]);
        let packed = Pitched {
            offset: 0,
            pitch: 10,
        };

        for (offset, pitch) in [(1, 10), (0, 11), (0, usize::MAX), (usize::MAX, 0)] {
            let beyond = Pitched { offset, pitch };
            for (from, to) in [(packed, beyond), (beyond, packed)] {
                let rows = Rows {
                    count: 10,
                    len: 10,
                    from,
                    to,
                };
                let error = region().copy_rows_from(&region(), rows).unwrap_err();
                assert!(matches!(error.kind(), ErrorKind::Range(_)));
            }
        }
    }
}
