//! Completion queues, queue pairs, and chains of work requests.

use std::{
    ffi::{c_int, c_void},
    io,
    os::fd::{AsRawFd, RawFd},
    ptr::{NonNull, null_mut},
    sync::Arc,
};

use tokio::io::unix::AsyncFd;

use super::{
    abi::{self, CompChannelHead, QpAttr, QpCap, QpHead, QpInitAttr, SendWr, Sge, Wc},
    device::Device,
    os::{check, check_pointer, readable, set_nonblocking},
};

/// A completion queue, with a channel of its own for its events.
pub struct CompletionQueue {
    cq: NonNull<c_void>,
    channel: NonNull<CompChannelHead>,
    device: Arc<Device>,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for CompletionQueue {}
// SAFETY: as above.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    /// A queue with room for `entries` completions.
    pub fn new(device: &Arc<Device>, entries: u32) -> io::Result<Arc<Self>> {
        let calls = &device.library.queue;
        let context = device.context.as_ptr();

        // SAFETY: the context is open.
        let channel = check_pointer(unsafe { (calls.ibv_create_comp_channel)(context) })?;
        // SAFETY: as above, and the channel was just made.
        let created = check_pointer(unsafe {
            (calls.ibv_create_cq)(context, entries as c_int, null_mut(), channel.as_ptr(), 0)
        });
        let cq = match created {
            Ok(cq) => cq,
            Err(error) => {
                // SAFETY: no queue has the channel.
                unsafe { (calls.ibv_destroy_comp_channel)(channel.as_ptr()) };
                return Err(error);
            }
        };

        let queue = Self {
            cq,
            channel,
            device: device.clone(),
        };
        set_nonblocking(queue.as_raw_fd())?;
        Ok(Arc::new(queue))
    }

    /// Takes the completions that are ready, as many as fit in `room`.
    pub fn poll<'a>(&self, room: &'a mut [Wc]) -> io::Result<&'a [Wc]> {
        let poll = self.device.head().poll_cq;
        // SAFETY: the queue is alive, and the call fills at most `room`.
        let count = unsafe { poll(self.cq.as_ptr(), room.len() as c_int, room.as_mut_ptr()) };

        // A failure is a negative count, which is out of range as a `usize`.
        room.get(..count as usize)
            .ok_or_else(|| io::Error::other("the completion queue has failed"))
    }

    /// Tells when the armed queue has got an entry.
    pub fn events(self: Arc<Self>) -> io::Result<AsyncFd<Arc<Self>>> {
        readable(self)
    }

    /// Empties the channel, and asks for an event on the next completion.
    pub fn arm(&self) -> io::Result<()> {
        loop {
            match self.take_event() {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                // The device is gone, so no event would ever come.
                Err(error) => return Err(error),
            }
        }

        // SAFETY: the queue is alive.
        check(unsafe { (self.device.head().req_notify_cq)(self.cq.as_ptr(), 0) })
    }

    /// Takes one event from the channel, without waiting for it.
    fn take_event(&self) -> io::Result<()> {
        let calls = &self.device.library.queue;
        let mut cq = null_mut();
        let mut context = null_mut();

        // SAFETY: the channel is alive, and both results outlive the call.
        check(unsafe { (calls.ibv_get_cq_event)(self.channel.as_ptr(), &mut cq, &mut context) })?;
        // Each event is acknowledged, or destroying the queue would block.
        // SAFETY: the queue is alive, and the channel serves it alone.
        unsafe { (calls.ibv_ack_cq_events)(self.cq.as_ptr(), 1) };
        Ok(())
    }
}

impl AsRawFd for CompletionQueue {
    fn as_raw_fd(&self) -> RawFd {
        // SAFETY: the channel is alive, and its descriptor never changes.
        unsafe { self.channel.as_ref().fd }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        let calls = &self.device.library.queue;
        // SAFETY: queue pairs hold their completion queue, so none is left.
        unsafe {
            (calls.ibv_destroy_cq)(self.cq.as_ptr());
            (calls.ibv_destroy_comp_channel)(self.channel.as_ptr());
        }
    }
}

/// A reliable connected queue pair. Dropping it destroys it.
pub struct QueuePair {
    qp: NonNull<QpHead>,
    is_destroyed: bool,
    completions: Arc<CompletionQueue>,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for QueuePair {}
// SAFETY: as above.
unsafe impl Sync for QueuePair {}

impl QueuePair {
    /// A queue pair with room for `depth` work requests, which report to `completions`.
    pub fn new(completions: &Arc<CompletionQueue>, depth: u32) -> io::Result<Self> {
        let mut attributes = QpInitAttr {
            send_cq: completions.cq.as_ptr(),
            recv_cq: completions.cq.as_ptr(),
            cap: QpCap {
                max_send_wr: depth,
                max_recv_wr: 1,
                max_send_sge: 1,
                max_recv_sge: 1,
                ..Default::default()
            },
            qp_type: abi::QPT_RC,
            ..Default::default()
        };

        let device = &completions.device;
        let create = device.library.queue.ibv_create_qp;
        // SAFETY: the domain and the completion queue are alive, and the queue pair holds both.
        let qp = check_pointer(unsafe { create(device.pd.as_ptr(), &mut attributes) })?;

        Ok(Self {
            qp,
            is_destroyed: false,
            completions: completions.clone(),
        })
    }

    /// The number that packets address it by.
    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive, and its number never changes.
        unsafe { self.qp.as_ref().qp_num }
    }

    /// Moves to `state`, and sets those of `attributes` that `mask` names.
    pub fn move_to(&self, state: u32, mut attributes: QpAttr, mask: c_int) -> io::Result<()> {
        attributes.qp_state = state;

        let modify = self.completions.device.library.queue.ibv_modify_qp;
        // SAFETY: the queue pair is alive, and the attributes hold no pointers.
        check(unsafe { modify(self.qp.as_ptr(), &mut attributes, mask | abi::QP_STATE) })
    }

    /// Posts and empties `chain`. After an error, some of it may have been posted.
    ///
    /// # Safety
    /// The local memory of each request stays allocated until that request or a later one has
    /// completed, or this queue pair is destroyed. Until then the NIC may read it or, for a read,
    /// change it.
    pub unsafe fn post(&self, chain: &mut Chain) -> io::Result<()> {
        let len = std::mem::take(&mut chain.len);
        if len == 0 {
            return Ok(());
        }

        // The library takes a linked list, which is built from its end.
        let mut first = null_mut();
        for link in chain.links[..len].iter_mut().rev() {
            link.request.next = first;
            link.request.sg_list = &mut link.local;
            first = &mut link.request;
        }

        let post = self.completions.device.head().post_send;
        // SAFETY: the list was just linked, and the call copies it. The caller answers for the
        // memory that it names.
        check(unsafe { post(self.qp.as_ptr(), first, &mut null_mut()) })
    }

    /// After success, the NIC does nothing more on its behalf.
    pub fn destroy(mut self) -> io::Result<()> {
        self.destroy_once()
    }

    fn destroy_once(&mut self) -> io::Result<()> {
        if self.is_destroyed {
            return Ok(());
        }
        self.is_destroyed = true;

        // The error state stops its work.
        _ = self.move_to(abi::QPS_ERR, QpAttr::default(), 0);

        let destroy = self.completions.device.library.queue.ibv_destroy_qp;
        // SAFETY: this happens once, and both callers end the queue pair's life.
        match check(unsafe { destroy(self.qp.as_ptr()) }) {
            // The device was removed, and the kernel has destroyed the queue pair already.
            Err(error) if error.raw_os_error() == Some(libc::EIO) => Ok(()),
            result => result,
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        _ = self.destroy_once();
    }
}

/// One RDMA READ or WRITE, for a send queue.
pub struct SendRequest {
    /// Its completion carries this.
    pub id: u64,
    pub write: bool,
    /// Whether it reports its completion. One that fails always does.
    pub signalled: bool,
    pub local: Sge,
    pub remote_address: u64,
    pub remote_key: u32,
}

/// Work requests to be posted by one call. It is reused, so that posting allocates nothing.
pub struct Chain {
    links: Box<[Link]>,
    /// How many of them are in use.
    len: usize,
}

/// A work request, and the local memory that it points to once it is posted.
#[derive(Clone, Default)]
struct Link {
    request: SendWr,
    local: Sge,
}

// SAFETY: the pointers inside are set by `post`, and followed only during that call.
unsafe impl Send for Chain {}
// SAFETY: as above.
unsafe impl Sync for Chain {}

impl Chain {
    pub fn new(capacity: usize) -> Self {
        let mut link = Link::default();
        link.request.num_sge = 1;

        Self {
            links: vec![link; capacity].into(),
            len: 0,
        }
    }

    pub fn is_full(&self) -> bool {
        self.len == self.links.len()
    }

    /// Adds a request. The chain must not be full.
    #[inline]
    pub fn push(&mut self, send: SendRequest) {
        let Link { request, local } = &mut self.links[self.len];
        self.len += 1;

        *local = send.local;
        request.wr_id = send.id;
        request.remote_addr = send.remote_address;
        request.rkey = send.remote_key;
        request.opcode = if send.write {
            abi::WR_RDMA_WRITE
        } else {
            abi::WR_RDMA_READ
        };
        request.send_flags = if send.signalled {
            abi::SEND_SIGNALED
        } else {
            0
        };
    }
}
