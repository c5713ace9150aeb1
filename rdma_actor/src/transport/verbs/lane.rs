//! A requester's connected queue pair, with its own completion queue.
#![allow(unsafe_code)]

use std::{
    fmt, io,
    sync::Arc,
    task::{Context, Poll},
};

use tokio::io::unix::AsyncFd;

use super::{
    pair::{Address, Unconnected},
    peer::{Peer, Ticket},
    protocol::{Connection, Open, Unopened},
    registration::{Registration, Rights, explain},
    routes::Path,
    sys::{
        Chain, CompletionQueue, QueuePair, WorkRequest,
        abi::{self, Wc},
    },
    window::Window,
};
use crate::Region;

/// Requests posted by one call. The NIC starts on them while the next are built.
const CHAIN: usize = 32;

/// Why a lane is finished.
#[derive(Debug)]
pub enum Fault {
    /// The request with this id failed with this status.
    Request(u64, u32),
    PortDown,
    Device(io::Error),
}

impl Fault {
    /// The request at fault, if it was one request's memory and not the path.
    pub fn culprit(&self) -> Option<u64> {
        match *self {
            Self::Request(id, abi::WC_LOC_PROT_ERR | abi::WC_REM_ACCESS_ERR) => Some(id),
            Self::Request(id, abi::WC_REM_INV_REQ_ERR | abi::WC_REM_OP_ERR) => Some(id),
            _ => None,
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Request(_, abi::WC_RETRY_EXC_ERR) => f.write_str(
                "the owner's NIC doesn't answer; check the link, its MTU, and ACTIX_RDMA_GID_INDEX",
            ),
            Self::Request(_, abi::WC_WR_FLUSH_ERR) => f.write_str("the queue pair failed"),
            Self::Request(_, status) => {
                write!(f, "a request failed with completion status {status}")
            }
            Self::PortDown => f.write_str("the port went down"),
            Self::Device(error) => write!(f, "the device failed: {error}"),
        }
    }
}

/// Dropping it stops all its work: the pair goes first.
pub struct Lane {
    pair: QueuePair,
    queue: AsyncFd<Arc<CompletionQueue>>,
    chain: Chain,
    depth: usize,
    /// Where the reads that flush writes put their byte.
    sink: (Registration, Region),
    ticket: Ticket,
    pub address: Address,
    /// The peer's epoch when it was opened.
    pub epoch: u64,
    /// Whether anything has ever completed on it.
    pub is_proven: bool,
}

impl Lane {
    pub async fn open(peer: &Peer, path: Path) -> Result<Self, Unopened> {
        let (epoch, rail) = (peer.epoch(), &peer.shared.rails.all[path.local as usize]);
        let address = rail
            .address()
            .ok_or_else(|| format!("{} is down", rail.name))?;
        let refused = |error| explain(&rail.name, "connect a queue pair", &error);
        let ticket = peer.ticket();
        let shared = peer.shared.clone();
        // Making room may mean unpinning gigabytes.
        let making = tokio::task::spawn_blocking(move || {
            let (rail, sink) = (
                &shared.rails.all[path.local as usize],
                Region::from(vec![0]),
            );
            shared.cache.with_room(|| {
                let queue = CompletionQueue::new(&rail.device, address.limits.depth)?;
                let requester = Unconnected::requester(&queue, address)?;
                Ok((
                    queue,
                    requester,
                    (rail.register(&sink, Rights::None)?, sink.clone()),
                ))
            })
        });
        let (queue, requester, sink) = making
            .await
            .map_err(|error| error.to_string())?
            .map_err(refused)?;
        let open = Open {
            connection: ticket.connection,
            rail: path.remote,
            from: requester.endpoint,
        };
        let responder = peer
            .service
            .send(open)
            .await
            .map_err(|error| error.to_string())??;
        Ok(Self {
            pair: requester.connect(&responder).map_err(refused)?,
            queue: queue.events().map_err(refused)?,
            chain: Chain::new(CHAIN),
            depth: address.limits.depth as usize,
            sink,
            ticket,
            address,
            epoch,
            is_proven: false,
        })
    }

    pub fn connection(&self) -> Connection {
        self.ticket.connection
    }

    /// Ends a lane that may have work in flight. Local memory is then quiet.
    pub fn abandon(self) {
        if let Err(error) = self.pair.destroy() {
            // Returning would hand back memory that the NIC may go on writing.
            eprintln!(
                "actix-rdma: aborting, since a NIC failed to destroy a queue pair with work in flight: {error}"
            );
            std::process::abort();
        }
    }

    /// Takes completions, and posts what then fits. True if anything completed.
    ///
    /// The window's local memory must be kept until the window is done or the lane is dropped. Its registrations pin the
    /// pages, but that would not keep the NIC from writing to memory that has been put to another use.
    pub fn pump(&mut self, window: &mut Window) -> Result<bool, Fault> {
        let mut room = [Wc::default(); 4];
        let completions = if window.bytes_in_flight() > 0 {
            self.queue.get_ref().poll(&mut room)
        } else {
            Ok(&[][..])
        };
        let completions = completions.map_err(Fault::Device)?;
        for completion in completions {
            if completion.status != abi::WC_SUCCESS {
                return Err(Fault::Request(completion.wr_id, completion.status));
            }
            self.is_proven = true;
            window.complete(completion.wr_id);
        }
        while let Some(next) = window.next(self.depth) {
            if next.is_flush {
                let (local, lkey, _) = self.sink.0.keys.locate(0);
                self.chain.push(
                    next.id,
                    &WorkRequest {
                        local,
                        lkey,
                        ..*next.request
                    },
                    next.signal,
                );
            } else {
                self.chain.push(next.id, next.request, next.signal);
            }
            if self.chain.is_full() {
                self.post()?;
            }
        }
        self.post().map(|()| !completions.is_empty())
    }

    #[inline]
    fn post(&mut self) -> Result<(), Fault> {
        // SAFETY: a lane is pumped only by a run, which holds its ops' memory, and which abandons each lane that has
        // work left before it ends. The sink outlives the pair.
        unsafe { self.pair.post(&mut self.chain) }.map_err(Fault::Device)
    }

    /// After this, [`poll_event`](Self::poll_event) tells of the next completion.
    pub fn arm(&self) -> Result<(), Fault> {
        self.queue.get_ref().arm().map_err(Fault::Device)
    }

    pub fn poll_event(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.queue
            .poll_read_ready(cx)
            .map(|ready| ready.into_iter().for_each(|mut ready| ready.clear_ready()))
    }
}
