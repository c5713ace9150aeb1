//! Copies that involve a GPU, and the waits that come before them.
#![allow(unsafe_code)]

use std::{
    sync::OnceLock,
    time::{Duration, Instant},
};

use super::{
    Allocation, Import,
    allocation::Pin,
    context::{Gpu, Transfer},
    driver::Result,
    stream::Mark,
};
use crate::{Region, memory::Span};

fn transfer(to: Span<'_>, from: Span<'_>) -> Transfer {
    assert!(to.is_writable() && to.len() == from.len());
    Transfer {
        to: to.address(),
        from: from.address(),
        len: to.len(),
    }
}

/// Copies between two spans of one length, either of which may be on a device. It waits for no user's stream.
pub(crate) fn copy_one(device: &Allocation, to: Span<'_>, from: Span<'_>) -> Result {
    // SAFETY: a span's bytes are live, and free of references while it is used to write.
    unsafe { device.gpu()?.copy([transfer(to, from)]) }
}

/// [`copy_one`] for many pairs of a destination and a source, with one wait for each run of pairs on the same GPU.
pub(crate) fn copy_each(pairs: &[(Region, Region)]) -> Vec<Result> {
    fn gpu_of((to, from): &(Region, Region)) -> u32 {
        to.device()
            .or(from.device())
            .expect("one end is on a device")
            .index
    }
    let copy = |pairs: &[(Region, Region)]| {
        let transfers = pairs
            .iter()
            .map(|(to, from)| transfer(to.span(), from.span()));
        // SAFETY: as in `copy_one`.
        unsafe { Gpu::open(gpu_of(&pairs[0]))?.copy(transfers) }
    };
    let mut results = Vec::with_capacity(pairs.len());
    for run in pairs.chunk_by(|one, next| gpu_of(one) == gpu_of(next)) {
        match copy(run) {
            // One bad copy must fail no other.
            Err(_) if run.len() > 1 => results.extend(run.chunks(1).map(copy)),
            result => results.extend(std::iter::repeat_n(result, run.len())),
        }
    }
    results
}

impl Import {
    /// Copies between `local` and the place `offset` bytes into the import.
    ///
    /// # Safety
    ///
    /// That range is within the import, and if `write`, its owner has exposed it for writing.
    pub unsafe fn copy(&self, offset: usize, local: Span<'_>, write: bool) -> Result {
        // SAFETY: the caller's promise. No reference can point into device memory.
        unsafe {
            let remote = Span::new((self.address + offset) as *mut u8, local.len(), write);
            self.gpu.copy([if write {
                transfer(remote, local)
            } else {
                transfer(local, remote)
            }])
        }
    }
}

/// Page-locks all of a host allocation until it is freed. Without that, copies are slower but still right.
pub(crate) fn pin(host: &Region, device: &Allocation) {
    host.attachment::<OnceLock<Option<Pin>>>().get_or_init(|| {
        let whole = host.whole();
        // SAFETY: an attachment is dropped before its memory.
        let pinned = device
            .gpu()
            .and_then(|gpu| unsafe { Pin::new(gpu, whole.as_ptr().addr(), whole.len()) });
        pinned
            .inspect_err(|error| tracing::debug!(%error, "staging through pageable memory"))
            .ok()
    });
}

/// The work that users had queued on some regions' streams at one moment.
pub(crate) struct Pending(Vec<(Mark, Region)>);

impl Pending {
    pub fn on<'a>(regions: impl IntoIterator<Item = &'a Region>) -> Result<Self> {
        let (mut seen, mut marks) = (Vec::new(), Vec::new());
        for region in regions {
            if let Some(cuda) = region.cuda()
                && let stream = (cuda.stream(), cuda.context.raw)
                && !seen.contains(&stream)
            {
                seen.push(stream);
                marks.extend(cuda.mark()?.map(|mark| (mark, region.clone())));
            }
        }
        Ok(Self(marks))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Polls, since a blocking wait could not be cancelled. It needs tokio's timers.
    pub async fn finished(self) -> Result {
        const EAGER: Duration = Duration::from_micros(200);
        const PAUSE: Duration = Duration::from_millis(1);
        let mut started = None;
        for (mark, _) in &self.0 {
            while !mark.is_reached()? {
                match started.get_or_insert_with(Instant::now).elapsed() {
                    waited if waited < EAGER => actix_mesh_runtime::yield_now().await,
                    _ => tokio::time::sleep(PAUSE).await,
                }
            }
        }
        Ok(())
    }
}
