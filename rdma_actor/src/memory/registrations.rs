//! Registrations that outlast the regions for which they were made.
//!
//! A binding to another language may have to borrow memory anew for each op, and would then
//! register it each time. An earlier registration may serve only if the memory still has the same
//! pages. For host memory the kernel tells that (`kept/`), and for a device's its driver does.

use std::{any::Any, fmt, sync::Arc};

use parking_lot::Mutex;

use super::{kept::Kept, region::Region};

/// What has been tied to some memory, with at most one value of each type.
pub(super) type Attachments = Mutex<Vec<Arc<dyn Any + Send + Sync>>>;

/// The value of type `T`, which is added if there is none.
pub(super) fn attached_to<T: Default + Send + Sync + 'static>(attachments: &Attachments) -> Arc<T> {
    let mut attachments = attachments.lock();
    for attached in attachments.iter() {
        if let Ok(found) = attached.clone().downcast() {
            return found;
        }
    }

    let fresh = Arc::<T>::default();
    attachments.push(fresh.clone());
    fresh
}

/// Attachments that may outlive an allocation's regions.
pub(super) enum Outlasting {
    Host(Kept),
    Device(Arc<Attachments>),
}

/// A place for the NIC registrations that ops make of one range of a GPU's memory.
///
/// Those normally end with the memory's last region. To have them serve later regions, keep one of
/// these beside the memory's owner, and give it to [`Region::with_registrations`].
///
/// It doesn't keep the memory alive, and gives peers no rights. Until its last clone is dropped,
/// the NICs may keep the physical pages from being reused.
#[derive(Clone, Default)]
pub struct Registrations(Arc<Mutex<Option<OfRange>>>);

struct OfRange {
    range: DeviceRange,
    attachments: Arc<Attachments>,
}

#[derive(PartialEq)]
struct DeviceRange {
    allocation_id: u64,
    start: usize,
    len: usize,
    writable: bool,
}

impl fmt::Debug for Registrations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registrations").finish_non_exhaustive()
    }
}

impl Region {
    /// Has ops on this region of host memory leave their NIC registrations to later regions of the
    /// same address, length and writability that were made in this way.
    ///
    /// They end as soon as any of the pages is unmapped, moved or dropped, even while the region
    /// lives, and after about a minute with no region. That takes private, anonymous memory, and
    /// [`can_watch_pages`](crate::can_watch_pages). Otherwise this changes nothing. No op may start
    /// on the region while another thread is in `madvise` on any of it.
    ///
    /// # Panics
    ///
    /// If the region has a clone or a slice.
    #[must_use]
    pub fn keeping_registrations(self) -> Self {
        if self.is_on_device() || self.is_empty() {
            return self;
        }

        let kept = Kept::new(&self.whole());
        self.with_outlasting(Outlasting::Host(kept))
    }

    /// Has ops on this region of a GPU's memory use the registrations in `kept`, and leave theirs
    /// there. Any that are of another range, or of an earlier allocation in the same place, end.
    ///
    /// It changes nothing for host memory. Nor does it for virtual memory, whose owner may unmap
    /// the pages of a live allocation and expects them to be freed.
    ///
    /// # Panics
    ///
    /// If the region has a clone or a slice.
    #[must_use]
    pub fn with_registrations(self, kept: &Registrations) -> Self {
        let Some(range) = self.device_range() else {
            kept.0.lock().take();
            return self;
        };

        let mut kept = kept.0.lock();
        kept.take_if(|kept| kept.range != range);
        let kept = kept.get_or_insert_with(|| OfRange {
            range,
            attachments: Arc::default(),
        });
        self.with_outlasting(Outlasting::Device(kept.attachments.clone()))
    }

    fn device_range(&self) -> Option<DeviceRange> {
        let whole = self.whole();
        Some(DeviceRange {
            allocation_id: self.device()?.allocation_id()?,
            start: whole.as_ptr().addr(),
            len: whole.len(),
            writable: whole.is_writable(),
        })
    }
}
