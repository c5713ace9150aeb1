//! An open device: its attributes, ports, GIDs and events.

use std::{
    ffi::{CStr, c_void},
    io,
    os::fd::{AsRawFd, RawFd},
    ptr::NonNull,
    sync::Arc,
};

use tokio::io::unix::AsyncFd;

use super::{
    abi::{self, AsyncEvent, ContextHead, DeviceAttr, DeviceHead, GidEntry, PortAttr},
    check,
    library::Library,
    made, readable, set_nonblocking,
};

/// A device context with its one protection domain.
pub struct Device {
    pub(super) library: &'static Library,
    pub(super) context: NonNull<ContextHead>,
    pub(super) pd: NonNull<c_void>,
    name: String,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// A device's name, and the device unless it couldn't be opened.
pub type Opened = (String, io::Result<Arc<Device>>);

/// Opens every device. The error says why libibverbs or the kernel offers none, and the cure.
pub fn open_devices() -> Result<Vec<Opened>, String> {
    let library = Library::get()?;
    let mut count = 0;
    // SAFETY: `count` outlives the call.
    let list = made(unsafe { (library.device.ibv_get_device_list)(&mut count) }).map_err(|error| {
        format!("the kernel offers no RDMA devices ({error}): load ib_uverbs and the driver of the NIC")
    })?;
    // SAFETY: the list holds `count` entries, which are valid until it is freed below.
    let entries = unsafe { std::slice::from_raw_parts(list.as_ptr(), count.max(0) as usize) };
    let opened = entries.iter().filter_map(|&entry| {
        // SAFETY: as above.
        let (name, transport) = unsafe { ((*entry).name, (*entry).transport_type) };
        let name = CStr::from_bytes_until_nul(&name)
            .ok()?
            .to_string_lossy()
            .into_owned();
        Some(match transport {
            // SAFETY: as above.
            abi::TRANSPORT_IB => (name.clone(), unsafe { Device::open(library, entry, name) }),
            _ => (
                name,
                Err(io::Error::new(
                    io::ErrorKind::Unsupported,
                    "it is neither InfiniBand nor RoCE",
                )),
            ),
        })
    });
    let opened = opened.collect();
    // SAFETY: devices that were opened stay valid without the list.
    unsafe { (library.device.ibv_free_device_list)(list.as_ptr()) };
    Ok(opened)
}

impl Device {
    /// # Safety
    /// `entry` is in a device list that has not been freed.
    unsafe fn open(
        library: &'static Library,
        entry: *mut DeviceHead,
        name: String,
    ) -> io::Result<Arc<Self>> {
        let calls = &library.device;
        // SAFETY: the caller vouches for `entry`, and a context is closed only if nothing else has it.
        let device = unsafe {
            let context = made((calls.ibv_open_device)(entry))?;
            let pd = made((calls.ibv_alloc_pd)(context.as_ptr()))
                .inspect_err(|_| _ = (calls.ibv_close_device)(context.as_ptr()))?;
            Self {
                library,
                context,
                pd,
                name,
            }
        };
        set_nonblocking(device.as_raw_fd())?;
        Ok(Arc::new(device))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn attributes(&self) -> io::Result<DeviceAttr> {
        let mut attributes = DeviceAttr::default();
        // SAFETY: the context is open, and `attributes` has the C layout.
        check(unsafe {
            (self.library.device.ibv_query_device)(self.context.as_ptr(), &mut attributes)
        })?;
        Ok(attributes)
    }

    /// Ports count from 1.
    pub fn port(&self, port: u8) -> io::Result<PortAttr> {
        let mut attributes = PortAttr::default();
        // SAFETY: the context is open, and `attributes` has the C layout.
        check(unsafe {
            (self.library.device.ibv_query_port)(self.context.as_ptr(), port, &mut attributes)
        })?;
        Ok(attributes)
    }

    /// The entries in use among the first `table_len` of a port's GID table.
    pub fn gids(&self, port: u8, table_len: i32) -> Vec<GidEntry> {
        let query = self.library.device._ibv_query_gid_ex;
        // An address vector has one byte for the index.
        let entries = (0..table_len.clamp(0, 256) as u32).filter_map(|index| {
            let mut entry = GidEntry::default();
            // SAFETY: the context is open, and the call writes at most the size that it is given.
            let code = unsafe {
                query(
                    self.context.as_ptr(),
                    port.into(),
                    index,
                    &mut entry,
                    0,
                    size_of::<GidEntry>(),
                )
            };
            // InfiniBand lists unused entries with the subnet's prefix alone.
            let unused = entry.gid == [0; 16]
                || entry.gid_type == abi::GID_TYPE_IB && entry.gid[8..] == [0; 8];
            (code == 0 && !unused).then_some(entry)
        });
        entries.collect()
    }

    /// Takes the type of the next asynchronous event, without waiting for one.
    pub fn next_event(&self) -> io::Result<u32> {
        let mut event = AsyncEvent::default();
        // SAFETY: the context is open. An event is acknowledged at once, or destroying its object would block.
        unsafe {
            check((self.library.device.ibv_get_async_event)(
                self.context.as_ptr(),
                &mut event,
            ))?;
            (self.library.device.ibv_ack_async_event)(&mut event);
        }
        Ok(event.event_type)
    }

    /// Tells when an event waits.
    pub fn events(self: Arc<Self>) -> io::Result<AsyncFd<Arc<Self>>> {
        readable(self)
    }

    pub(super) fn head(&self) -> &ContextHead {
        // SAFETY: the context is open, and this part of it never changes.
        unsafe { self.context.as_ref() }
    }
}

impl AsRawFd for Device {
    fn as_raw_fd(&self) -> RawFd {
        self.head().async_fd
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: everything made on the device holds it, so none of that is left.
        unsafe {
            (self.library.device.ibv_dealloc_pd)(self.pd.as_ptr());
            (self.library.device.ibv_close_device)(self.context.as_ptr());
        }
    }
}
