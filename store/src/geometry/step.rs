//! Chooses between copying run by run and going through a staging buffer.
//!
//! Each run costs an op, which is too much for short ones. So where short runs lie close together,
//! they are fetched in one read, gaps and all, and the wanted cells are picked out on the host.

use std::{borrow::Cow, cmp::Reverse};

use super::walk::Walk;

/// A run of this many bytes is worth an op of its own. Gaps up to this size between shorter runs
/// are read through.
const LONG_RUN: usize = 1024;
/// The most that one step stages, which stays in a core's cache.
const STAGED_BYTES: usize = 512 << 10;

#[derive(Debug, Clone)]
pub(crate) enum Step {
    /// Each run goes straight to the destination.
    Direct(Walk),
    /// `fetch` fills a staging buffer from its start, and `unpack` takes the cells on from there.
    /// `whole` is the two in one, for a source that can be read where it is.
    Staged {
        whole: Walk,
        fetch: Walk,
        unpack: Box<Unpack>,
    },
}

impl Step {
    /// Emits the steps that carry out `walk` on source cells of `width` bytes. If it `converts`
    /// them to another type, they are always staged.
    pub fn plan(walk: Walk, width: usize, converts: bool, emit: &mut impl FnMut(Self)) {
        let Reads { outer_axes, span } = Reads::of(&walk, width);

        let saves_no_reads = outer_axes == walk.axes.len();
        let has_long_runs = walk.run * width >= LONG_RUN;
        if !converts && (saves_no_reads || has_long_runs) {
            emit(Self::Direct(walk));
            return;
        }

        // The reads lie end to end in the buffer. That sets the outer axes' strides there, which
        // is the destination of the fetch and the source of the unpacking.
        let mut fetch_axes = walk.axes[..outer_axes].to_vec();
        let mut unpack_axes = walk.all_axes();
        let mut staged_len = span;
        for index in (0..outer_axes).rev() {
            fetch_axes[index].to = staged_len;
            unpack_axes[index].from = staged_len;
            staged_len *= fetch_axes[index].size;
        }

        if staged_len.max(walk.len()) * width > STAGED_BYTES {
            for half in walk.halves() {
                Self::plan(half, width, converts, emit);
            }
            return;
        }

        let fetch = Walk {
            from: walk.from,
            to: 0,
            axes: fetch_axes,
            run: span,
        };
        let unpack = Box::new(Unpack::new(&Walk::new(0, walk.to, unpack_axes)));
        emit(Self::Staged {
            whole: walk,
            fetch,
            unpack,
        });
    }
}

/// How a walk's source is read if it is staged.
struct Reads {
    /// How many of the walk's axes need a read for each index.
    outer_axes: usize,
    /// How many cells one read spans. It takes in all the other axes.
    span: usize,
}

impl Reads {
    /// Takes axes into one read, from the inside out, for as long as that is worth their gaps.
    fn of(walk: &Walk, width: usize) -> Self {
        let mut outer_axes = walk.axes.len();
        let mut span = walk.run;
        let mut has_short_runs = false;

        for axis in walk.axes.iter().rev() {
            let gap = axis.from.saturating_sub(span);
            if gap > 0 {
                has_short_runs |= span * width < LONG_RUN;
                if !has_short_runs || gap * width > LONG_RUN {
                    break;
                }
            }

            span += (axis.size - 1) * axis.from;
            outer_axes -= 1;
        }
        Self { outer_axes, span }
    }
}

/// Takes cells from host memory to a destination in two moves, so that the destination, which may
/// be on a device, is written in the longest runs that it has.
#[derive(Debug, Clone)]
pub(crate) struct Unpack {
    /// The same in one move, for where that is better.
    pub direct: Walk,
    /// From the source to a buffer that has the cells packed, in the destination's order.
    arrange: Walk,
    /// From that buffer to the destination.
    write: Walk,
}

impl Unpack {
    pub fn new(walk: &Walk) -> Self {
        let mut arrange = walk.all_axes();
        arrange.sort_by_key(|axis| Reverse(axis.to));
        let mut write = arrange.clone();

        // Give both their strides in the packed buffer between them.
        let mut stride = 1;
        for (arrange, write) in arrange.iter_mut().zip(&mut write).rev() {
            arrange.to = stride;
            write.from = stride;
            stride *= arrange.size;
        }

        Self {
            direct: walk.clone(),
            arrange: Walk::new(walk.from, 0, arrange),
            write: Walk::new(0, walk.to, write),
        }
    }

    /// The wanted cells of `source`, in the destination's order.
    pub fn arrange<'a>(&self, source: &'a [u8], width: usize) -> Cow<'a, [u8]> {
        let walk = &self.arrange;
        let run_len = walk.run * width;
        if walk.axes.is_empty() {
            return source[walk.from * width..][..run_len].into();
        }

        let mut arranged = vec![0; walk.len() * width];
        for (from, to) in walk.runs() {
            arranged[to * width..][..run_len].copy_from_slice(&source[from * width..][..run_len]);
        }
        arranged.into()
    }

    /// Each run of the arranged cells, after the byte at which it starts in the destination.
    pub fn runs<'a>(
        &'a self,
        arranged: &'a [u8],
        width: usize,
    ) -> impl Iterator<Item = (usize, &'a [u8])> {
        let run_len = self.write.run * width;
        self.write
            .runs()
            .map(move |(from, to)| (to * width, &arranged[from * width..][..run_len]))
    }
}
