//! Checks the ranges that users give.

use std::ops::{Bound, Range, RangeBounds};

use crate::{Error, ErrorKind};

/// Turns any kind of range into a plain one, which must lie within `len` bytes.
pub(crate) fn resolve(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>, Error> {
    let start = match range.start_bound() {
        Bound::Included(start) => *start,
        Bound::Excluded(start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(end) => end.saturating_add(1),
        Bound::Excluded(end) => *end,
        Bound::Unbounded => len,
    };

    if start > end || end > len {
        let reason = format!("the range {start}..{end} is not within {len} bytes");
        return Err(ErrorKind::Range(reason).into());
    }
    Ok(start..end)
}
