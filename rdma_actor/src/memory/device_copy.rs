//! Copies between regions of which one is on a device.
#![allow(unsafe_code)]

use std::sync::OnceLock;

use super::{device::DeviceMemory, region::Region};
use crate::ErrorKind;

/// Two regions of one length, of which at least one is on a device.
pub(crate) struct DeviceCopy {
    pub to: Region,
    pub from: Region,
}

impl DeviceCopy {
    /// The device that makes it.
    fn device(&self) -> &dyn DeviceMemory {
        let device = self.to.device().or(self.from.device());
        device.expect("one end is on a device")
    }
}

/// Makes the copies in order, with one wait for each run of them on the same device.
pub(crate) fn copy_each(copies: &[DeviceCopy]) -> Vec<Result<(), ErrorKind>> {
    let on_one_device =
        |one: &DeviceCopy, next: &DeviceCopy| one.device().location() == next.device().location();

    let mut results = Vec::with_capacity(copies.len());
    for run in copies.chunk_by(on_one_device) {
        match copy_together(run) {
            // One bad copy must fail no other.
            Err(_) if run.len() > 1 => results.extend(run.chunks(1).map(copy_together)),
            result => results.extend(std::iter::repeat_n(result, run.len())),
        }
    }
    results
}

fn copy_together(run: &[DeviceCopy]) -> Result<(), ErrorKind> {
    let pairs: Vec<_> = run
        .iter()
        .map(|copy| (copy.to.span(), copy.from.span()))
        .collect();
    run[0].device().copy(&pairs)
}

/// What keeps a host allocation page-locked. It is empty if the driver refused.
#[derive(Default)]
struct PageLock(OnceLock<Option<Box<dyn Send + Sync>>>);

/// Page-locks all of a host allocation until it is freed. Without that, copies are slower but still
/// right.
pub(crate) fn pin_for_device(host: &Region, device: &dyn DeviceMemory) {
    host.attachment::<PageLock>().0.get_or_init(|| {
        // SAFETY: an attachment is dropped before its memory.
        match unsafe { device.pin_host(host.whole().span()) } {
            Ok(guard) => Some(guard),
            Err(error) => {
                tracing::debug!(%error, "staging through pageable memory");
                None
            }
        }
    });
}
