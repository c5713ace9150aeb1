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
    Device,
    abi::{self, CompChannelHead, QpAttr, QpCap, QpHead, QpInitAttr, SendWr, Sge, Wc},
    check, made, readable, set_nonblocking,
};

/// A completion queue with a channel of its own.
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
    pub fn new(device: &Arc<Device>, entries: u32) -> io::Result<Arc<Self>> {
        let (calls, context) = (&device.library.queue, device.context.as_ptr());
        // SAFETY: the context is open, and a channel is destroyed only if no queue has it.
        let queue = unsafe {
            let channel = made((calls.ibv_create_comp_channel)(context))?;
            let cq = made((calls.ibv_create_cq)(
                context,
                entries as c_int,
                null_mut(),
                channel.as_ptr(),
                0,
            ))
            .inspect_err(|_| _ = (calls.ibv_destroy_comp_channel)(channel.as_ptr()))?;
            Self {
                cq,
                channel,
                device: device.clone(),
            }
        };
        set_nonblocking(queue.as_raw_fd())?;
        Ok(Arc::new(queue))
    }

    /// Takes the completions that are ready, as many as fit in `room`.
    pub fn poll<'a>(&self, room: &'a mut [Wc]) -> io::Result<&'a [Wc]> {
        // SAFETY: the queue is alive, and the call fills at most `room`.
        let count = unsafe {
            (self.device.head().poll_cq)(self.cq.as_ptr(), room.len() as c_int, room.as_mut_ptr())
        };
        room.get(..count as usize)
            .ok_or_else(|| io::Error::other("the completion queue has failed"))
    }

    /// Tells when the armed queue has got an entry.
    pub fn events(self: Arc<Self>) -> io::Result<AsyncFd<Arc<Self>>> {
        readable(self)
    }

    /// Empties the channel, and asks for an event on the next completion.
    pub fn arm(&self) -> io::Result<()> {
        let calls = &self.device.library.queue;
        let (mut cq, mut context) = (null_mut(), null_mut());
        let mut take = || {
            // SAFETY: the channel serves this queue alone, and both results outlive the call.
            check(unsafe { (calls.ibv_get_cq_event)(self.channel.as_ptr(), &mut cq, &mut context) })
        };
        loop {
            match take() {
                // SAFETY: the queue is alive. Each event is acknowledged, or destroying the queue would block.
                Ok(()) => unsafe { (calls.ibv_ack_cq_events)(self.cq.as_ptr(), 1) },
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                // The device is gone, so no event would ever come.
                Err(error) => return Err(error),
            }
        }
        // SAFETY: the queue is alive.
        check(unsafe { (self.device.head().req_notify_cq)(self.cq.as_ptr(), 0) })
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
    queue: Arc<CompletionQueue>,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for QueuePair {}
// SAFETY: as above.
unsafe impl Sync for QueuePair {}

impl QueuePair {
    /// A pair with room for `depth` work requests.
    pub fn new(queue: &Arc<CompletionQueue>, depth: u32) -> io::Result<Self> {
        let (device, cq) = (&queue.device, queue.cq.as_ptr());
        let cap = QpCap {
            max_send_wr: depth,
            max_recv_wr: 1,
            max_send_sge: 1,
            max_recv_sge: 1,
            ..Default::default()
        };
        let mut wanted = QpInitAttr {
            send_cq: cq,
            recv_cq: cq,
            cap,
            qp_type: abi::QPT_RC,
            ..Default::default()
        };
        // SAFETY: the domain and the queue are alive, and the pair holds both.
        let qp =
            made(unsafe { (device.library.queue.ibv_create_qp)(device.pd.as_ptr(), &mut wanted) })?;
        Ok(Self {
            qp,
            is_destroyed: false,
            queue: queue.clone(),
        })
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the pair is alive, and its number never changes.
        unsafe { self.qp.as_ref().qp_num }
    }

    /// Moves to the state in `attributes`, setting those of the others that `mask` names.
    pub fn advance(&self, mut attributes: QpAttr, mask: c_int) -> io::Result<()> {
        let modify = self.queue.device.library.queue.ibv_modify_qp;
        // SAFETY: the pair is alive, and the attributes hold no pointers.
        check(unsafe { modify(self.qp.as_ptr(), &mut attributes, mask | abi::QP_STATE) })
    }

    /// Posts and empties `chain`. After an error, some of it may have been posted.
    ///
    /// # Safety
    /// The local memory of each request stays allocated until that request or a later one has completed, or this
    /// pair is destroyed. Until then the NIC may read it or, for a read, change it.
    pub unsafe fn post(&self, chain: &mut Chain) -> io::Result<()> {
        let mut first = null_mut();
        for (request, segment) in chain.entries[..std::mem::take(&mut chain.len)]
            .iter_mut()
            .rev()
        {
            (request.next, request.sg_list) = (first, segment);
            first = request;
        }
        if first.is_null() {
            return Ok(());
        }
        // SAFETY: the list was just linked and the call copies it. The caller answers for the memory that it names.
        check(unsafe {
            (self.queue.device.head().post_send)(self.qp.as_ptr(), first, &mut null_mut())
        })
    }

    /// After success, the NIC does nothing more on its behalf.
    pub fn destroy(mut self) -> io::Result<()> {
        self.destroy_once()
    }

    fn destroy_once(&mut self) -> io::Result<()> {
        if std::mem::replace(&mut self.is_destroyed, true) {
            return Ok(());
        }
        _ = self.advance(
            QpAttr {
                qp_state: abi::QPS_ERR,
                ..Default::default()
            },
            0,
        );
        // SAFETY: this happens once, and both callers end the pair's life.
        match check(unsafe { (self.queue.device.library.queue.ibv_destroy_qp)(self.qp.as_ptr()) }) {
            // The device was removed, and the kernel has destroyed the pair already.
            Err(error) if error.raw_os_error() == Some(libc::EIO) => Ok(()),
            destroyed => destroyed,
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        _ = self.destroy_once();
    }
}

/// One RDMA READ or WRITE.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WorkRequest {
    pub write: bool,
    pub len: u32,
    pub local: u64,
    pub lkey: u32,
    pub remote: u64,
    pub rkey: u32,
}

/// Work requests to be posted by one call. It is reused, so that posting allocates nothing.
pub struct Chain {
    entries: Box<[(SendWr, Sge)]>,
    len: usize,
}

// SAFETY: the pointers inside are set by `post`, and followed only during that call.
unsafe impl Send for Chain {}
// SAFETY: as above.
unsafe impl Sync for Chain {}

impl Chain {
    pub fn new(capacity: usize) -> Self {
        Self {
            entries: vec![
                (
                    SendWr {
                        num_sge: 1,
                        ..Default::default()
                    },
                    Sge::default()
                );
                capacity
            ]
            .into(),
            len: 0,
        }
    }

    pub fn is_full(&self) -> bool {
        self.len == self.entries.len()
    }

    /// Adds a request, which reports its completion under `id` if it is `signalled` or fails.
    pub fn push(&mut self, id: u64, work: &WorkRequest, signalled: bool) {
        let (request, segment) = &mut self.entries[self.len];
        *segment = Sge {
            addr: work.local,
            length: work.len,
            lkey: work.lkey,
        };
        request.wr_id = id;
        request.opcode = if work.write {
            abi::WR_RDMA_WRITE
        } else {
            abi::WR_RDMA_READ
        };
        request.send_flags = if signalled { abi::SEND_SIGNALED } else { 0 };
        (request.remote_addr, request.rkey) = (work.remote, work.rkey);
        self.len += 1;
    }
}
