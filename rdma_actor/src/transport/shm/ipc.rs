//! CUDA IPC: maps an owner's device memory into a context of this process.
//!
//! Memory must not be freed while another process has it mapped. So the owner keeps what it has exported until the
//! peer says that it has closed it, or closes its socket. Each end has a thread of its own, which outlives its proc
//! for as long as that takes, and which the driver's slow calls hold up harmlessly.

use std::{
    io::{self, Read, Write},
    net::Shutdown,
    sync::{
        Arc, Weak,
        mpsc::{self, RecvTimeoutError},
    },
    time::{Duration, Instant},
};

use actix_mesh::{
    ProcId,
    plugin::{ProcExt, Reach, Socket},
};
use parking_lot::RwLock;
use rustc_hash::FxHashMap;
use tokio::sync::{Mutex, oneshot};

use crate::{
    Region,
    memory::{Import, Importer, IpcHandle},
    table::{Control, Refusal, Table},
    transport::{Context, Op, TransportError},
};

const SERVICE: &str = "rdma-cuda-ipc-1";
/// How often a peer that has anything mapped looks for revoked exposures.
const SWEEP: Duration = Duration::from_millis(100);
/// An answer is the exposure's offset in its allocation and the allocation's handle, or `REFUSED` and the reason.
const ANSWER: usize = 256;
const REFUSED: u64 = u64::MAX;

/// An exposure, as mapped for one of the peer's GPUs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Id {
    slot: u32,
    key: u64,
    gpu: u32,
}

impl Id {
    fn of(op: &Op) -> Option<Self> {
        if !op.remote.on_device {
            return None;
        }
        let gpu = op.local.device()?.index();
        Some(Self {
            slot: op.remote.slot,
            key: op.remote.key,
            gpu,
        })
    }

    /// Asks for the handle, or with `is_open` false says that it has been closed.
    fn send(self, socket: &Socket, is_open: bool) -> io::Result<()> {
        let words = [self.slot.into(), self.key, self.gpu.into(), is_open.into()];
        Blocking(socket).write_all(words.map(u64::to_le_bytes).as_flattened())
    }

    fn receive(socket: &Socket) -> io::Result<(Self, bool)> {
        let mut words = [[0; 8]; 4];
        Blocking(socket).read_exact(words.as_flattened_mut())?;
        let [slot, key, gpu, is_open] = words.map(u64::from_le_bytes);
        Ok((
            Self {
                slot: slot as u32,
                key,
                gpu: gpu as u32,
            },
            is_open != 0,
        ))
    }
}

/// A socket whose writes raise no SIGPIPE.
struct Blocking<'a>(&'a Socket);

impl Read for Blocking<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (&**self.0).read(into)
    }
}

impl Write for Blocking<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.send_with_flags(bytes, libc::MSG_NOSIGNAL)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn spawn(socket: Socket, work: impl FnOnce(&Socket) + Send + 'static) -> io::Result<()> {
    socket.set_nonblocking(false)?;
    std::thread::Builder::new()
        .name("rdma-cuda-ipc".into())
        .spawn(move || work(&socket))
        .map(drop)
}

pub(super) fn serve(context: &Context) {
    let table = Arc::downgrade(&context.table);
    context.proc.serve_streams(SERVICE, move |peer, stream| {
        let table = table.clone();
        if let Err(error) = spawn(stream.socket, move |socket| {
            export_until_closed(socket, &table)
        }) {
            tracing::debug!(%peer, %error, "can't share device memory with a peer");
        }
    });
}

fn export_until_closed(socket: &Socket, table: &Weak<Table>) {
    let mut kept = FxHashMap::default();
    while let Ok((id, is_open)) = Id::receive(socket) {
        if !is_open {
            kept.remove(&id);
            continue;
        }
        let (offset, body) = match export(table, id) {
            Ok((region, handle, offset)) => {
                kept.insert(id, region);
                (offset as u64, handle.to_vec())
            }
            Err(reason) => (REFUSED, reason.into_bytes()),
        };
        let mut answer = [&offset.to_le_bytes()[..], &body].concat();
        answer.resize(ANSWER, 0);
        if Blocking(socket).write_all(&answer).is_err() {
            let _ = socket.shutdown(Shutdown::Write);
        }
    }
}

fn export(table: &Weak<Table>, id: Id) -> Result<(Region, IpcHandle, usize), String> {
    let region = table
        .upgrade()
        .and_then(|table| table.find(id.slot, id.key).ok()?.region())
        .ok_or("it is revoked")?;
    let device = region.device().ok_or("it is not device memory")?;
    let (handle, offset) = device
        .export_ipc(region.as_ptr().addr())
        .map_err(|error| error.to_string())?;
    Ok((region, handle, offset))
}

/// A mapped exposure.
pub(super) struct Mapped {
    pub import: Box<dyn Import>,
    /// Of the exposure in the import.
    pub offset: usize,
}

type Known = RwLock<FxHashMap<Id, Result<Arc<Mapped>, TransportError>>>;
type Request = (Vec<(Id, Importer)>, oneshot::Sender<()>);

/// What is mapped of one owner. The thread starts with the first op that needs it.
pub(super) struct Imports {
    context: Context,
    owner: ProcId,
    control: Arc<Control>,
    known: Arc<Known>,
    keeper: Mutex<Option<mpsc::SyncSender<Request>>>,
}

impl Imports {
    pub fn new(context: &Context, owner: ProcId, control: Arc<Control>) -> Self {
        Self {
            context: context.clone(),
            owner,
            control,
            known: Arc::default(),
            keeper: Mutex::default(),
        }
    }

    /// Only ops between two GPUs go this way: one with host memory here must not start CUDA in this process.
    pub fn is_for(op: &Op) -> bool {
        Id::of(op).is_some()
    }

    pub fn get(&self, op: &Op) -> Result<Arc<Mapped>, TransportError> {
        let found = Id::of(op).and_then(|id| self.known.read().get(&id).cloned());
        found.unwrap_or_else(|| {
            Err(TransportError::unsupported(
                "the owner doesn't answer requests for CUDA IPC",
            ))
        })
    }

    /// Tries to map what the ops need; `get` tells how that went. The future may be dropped.
    pub async fn open(&self, ops: &[Op]) {
        let mut missing = FxHashMap::default();
        for op in ops {
            if let Some(id) = Id::of(op)
                && let Some(device) = op.local.device()
                && !self.known.read().contains_key(&id)
            {
                missing.insert(id, device.importer());
            }
        }
        if missing.is_empty() {
            return;
        }
        let mut keeper = self.keeper.lock().await;
        if keeper.is_none() {
            let started = self.start_keeper().await;
            *keeper = started
                .inspect_err(|trouble| tracing::debug!(reason = trouble.reason(), "no CUDA IPC"))
                .ok();
        }
        let (done, opened) = oneshot::channel();
        // The queue fills only with requests that were dropped while the owner was stalled.
        if keeper
            .as_ref()
            .is_some_and(|keeper| keeper.try_send((Vec::from_iter(missing), done)).is_ok())
        {
            let _ = opened.await;
        }
    }

    async fn start_keeper(&self) -> Result<mpsc::SyncSender<Request>, TransportError> {
        let stream = self
            .context
            .proc
            .open_stream(self.owner, SERVICE, Reach::SameHost)
            .await
            .map_err(TransportError::of_stream)?;
        let (sender, requests) = mpsc::sync_channel(16);
        let (known, control) = (self.known.clone(), self.control.clone());
        let keep = move |socket: &Socket| {
            let _ = Keeper {
                socket,
                known: &known,
                control: &control,
            }
            .run(&requests);
            // The socket's closing tells the owner that nothing is mapped any more.
            let mappings = std::mem::take(&mut *known.write());
            mappings.into_values().flatten().for_each(close);
        };
        spawn(stream.socket, keep)
            .map(|()| sender)
            .map_err(TransportError::broken)
    }
}

/// Waits for the copy that may still be using it.
fn close(mut mapped: Arc<Mapped>) {
    while let Err(shared) = Arc::try_unwrap(mapped) {
        mapped = shared;
        std::thread::sleep(Duration::from_millis(1));
    }
}

struct Keeper<'a> {
    socket: &'a Socket,
    known: &'a Known,
    control: &'a Control,
}

impl Keeper<'_> {
    fn run(&self, requests: &mpsc::Receiver<Request>) -> io::Result<()> {
        let mut swept = Instant::now();
        loop {
            let is_idle = self.known.read().is_empty();
            match if is_idle {
                requests.recv().map_err(Into::into)
            } else {
                requests.recv_timeout(SWEEP)
            } {
                Ok((ids, _done_when_dropped)) => ids
                    .into_iter()
                    .try_for_each(|(id, import)| self.open(id, import))?,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
            if swept.elapsed() >= SWEEP {
                self.sweep()?;
                swept = Instant::now();
            }
        }
    }

    fn open(&self, id: Id, import: Importer) -> io::Result<()> {
        if self.known.read().contains_key(&id) {
            return Ok(());
        }
        let (mut offset, mut body) = ([0; 8], [0; ANSWER - 8]);
        id.send(self.socket, true)?;
        Blocking(self.socket).read_exact(&mut offset)?;
        Blocking(self.socket).read_exact(&mut body)?;
        let mapped = match u64::from_le_bytes(offset) {
            REFUSED => Err(TransportError::unsupported(
                String::from_utf8_lossy(&body).trim_end_matches('\0'),
            )),
            offset => import(id.gpu, std::array::from_fn(|index| body[index]))
                .map(|import| {
                    Arc::new(Mapped {
                        import,
                        offset: offset as usize,
                    })
                })
                .map_err(TransportError::unsupported),
        };
        if mapped.is_err() {
            id.send(self.socket, false)?;
        }
        self.known.write().insert(id, mapped);
        Ok(())
    }

    fn sweep(&self) -> io::Result<()> {
        let is_revoked = |id: &Id| {
            self.control
                .slot(id.slot)
                .is_none_or(|slot| slot.version(id.key) == Err(Refusal::Revoked))
        };
        let revoked: Vec<_> = self
            .known
            .read()
            .keys()
            .copied()
            .filter(is_revoked)
            .collect();
        for id in revoked {
            let removed = self.known.write().remove(&id);
            if let Some(Ok(mapped)) = removed {
                close(mapped);
                id.send(self.socket, false)?;
            }
        }
        Ok(())
    }
}
