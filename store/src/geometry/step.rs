//! Chooses between copying run by run and going through a staging buffer.

use std::{borrow::Cow, cmp::Reverse};

use super::{Walk, walk::Axis};

/// A run of this many bytes is worth an op of its own. Gaps up to this size between shorter runs are read through.
const LONG_RUN: usize = 1024;
/// The most that one step stages, which stays in a core's cache.
const STAGED_BYTES: usize = 512 << 10;

#[derive(Debug, Clone)]
pub(crate) enum Step {
    Direct(Walk),
    /// `fetch` fills a staging buffer from its start.
    Staged {
        fetch: Walk,
        unpack: Box<Unpack>,
    },
}

impl Step {
    /// The steps that carry out `walk` on source cells of `width` bytes. Cells that need converting are always staged.
    pub fn plan(walk: Walk, width: usize, converts: bool, emit: &mut impl FnMut(Self)) {
        let (outer, span) = split_axes(&walk, width);
        if !converts && (outer == walk.axes.len() || walk.run * width >= LONG_RUN) {
            return emit(Self::Direct(walk));
        }
        let (mut fetched, mut staged) = (walk.axes[..outer].to_vec(), walk.all_axes());
        let mut len = span;
        for (fetched, staged) in fetched.iter_mut().zip(&mut staged[..outer]).rev() {
            (fetched.to, staged.from) = (len, len);
            len *= fetched.size;
        }
        if len.max(walk.len()) * width > STAGED_BYTES {
            return walk
                .halves()
                .into_iter()
                .for_each(|half| Self::plan(half, width, converts, emit));
        }
        let fetch = Walk {
            from: walk.from,
            to: 0,
            axes: fetched,
            run: span,
        };
        emit(Self::Staged {
            fetch,
            unpack: Box::new(Unpack::new(&Walk::new(0, walk.to, staged))),
        });
    }
}

/// How many outer axes need a read for each index, and how many cells one read of the other axes spans.
fn split_axes(walk: &Walk, width: usize) -> (usize, usize) {
    let (mut outer, mut span, mut short) = (walk.axes.len(), walk.run, false);
    for axis in walk.axes.iter().rev() {
        let gap = axis.from.saturating_sub(span);
        if gap > 0 {
            short |= span * width < LONG_RUN;
            if !short || gap * width > LONG_RUN {
                break;
            }
        }
        span += (axis.size - 1) * axis.from;
        outer -= 1;
    }
    (outer, span)
}

/// Takes cells from host memory to a destination in two moves, so that the destination, which may be on a device, is
/// written in the longest runs that it has.
#[derive(Debug, Clone)]
pub(crate) struct Unpack {
    arrange: Walk,
    land: Walk,
}

impl Unpack {
    pub fn new(walk: &Walk) -> Self {
        let mut arrange = walk.all_axes();
        arrange.sort_by_key(|axis| Reverse(axis.to));
        let (mut land, mut len) = (arrange.clone(), 1);
        for (Axis { to, size, .. }, Axis { from, .. }) in arrange.iter_mut().zip(&mut land).rev() {
            (*to, *from) = (len, len);
            len *= *size;
        }
        Self {
            arrange: Walk::new(walk.from, 0, arrange),
            land: Walk::new(0, walk.to, land),
        }
    }

    /// The wanted cells of `source`, in the destination's order.
    pub fn arrange<'a>(&self, source: &'a [u8], width: usize) -> Cow<'a, [u8]> {
        let (walk, run) = (&self.arrange, self.arrange.run * width);
        if walk.axes.is_empty() {
            return source[walk.from * width..][..run].into();
        }
        let mut arranged = vec![0; walk.len() * width];
        for (from, to) in walk.runs() {
            arranged[to * width..][..run].copy_from_slice(&source[from * width..][..run]);
        }
        arranged.into()
    }

    /// Each run of the arranged cells, with its place in the destination in bytes.
    pub fn land<'a>(
        &'a self,
        arranged: &'a [u8],
        width: usize,
    ) -> impl Iterator<Item = (usize, &'a [u8])> {
        self.land.runs().map(move |(from, to)| {
            (
                to * width,
                &arranged[from * width..][..self.land.run * width],
            )
        })
    }
}
