//! Reads and writes one owner's memory, with no help from it.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::OwnedFd,
    sync::{Arc, OnceLock, atomic::AtomicU64},
};

use actix_mesh::{
    ProcId,
    plugin::{ProcExt, Reach},
};
use futures_util::future::BoxFuture;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    process::{Pid, PidfdFlags, pidfd_open},
};
use tokio_util::sync::CancellationToken;

use super::{SERVICE, ipc::Imports, socket::FileSocket};
use crate::{
    Handle,
    memory::{Atomic, MAX_ARENAS, Mapping, Span},
    settings::Settings,
    table::{Control, Lease, Place, Refusal},
    transport::{
        Channel, Context, INLINE_LIMIT, Op, Ops, Outcome, TransportError,
        job::{Job, Piece},
    },
};

/// The owner's process. The descriptor shows whether its id still means it.
struct Process(Pid, OwnedFd);

impl Process {
    /// A process that runs another program keeps its id, but hangs up on its `socket`.
    fn check_alive(&self, socket: &FileSocket) -> io::Result<()> {
        match poll(
            &mut [
                PollFd::new(&self.1, PollFlags::IN),
                PollFd::new(socket, PollFlags::HUP),
            ],
            Some(&Timespec::default()),
        ) {
            Ok(1..) => Err(Errno::SRCH.into()),
            _ => Ok(()),
        }
    }
}

/// Where a range of an exposure can be reached.
enum Target<'a> {
    Mapped(Span<'a>),
    Address(usize),
    UnmappedArena,
}

pub(super) struct Peer {
    settings: Settings,
    /// It stays open while any copy runs: the owner takes its closing as the end of all leases.
    socket: FileSocket,
    asking: tokio::sync::Mutex<()>,
    control: Arc<Control>,
    imports: Imports,
    leases: Mapping,
    arenas: [OnceLock<Mapping>; MAX_ARENAS],
    process: Result<Process, TransportError>,
    /// Set once the kernel has refused a cross-process copy.
    denied: OnceLock<TransportError>,
}

async fn receive_mapping(socket: &FileSocket) -> io::Result<(usize, Mapping)> {
    let (number, file) = socket.receive().await?;
    let file =
        file.ok_or_else(|| io::Error::other("a shared file didn't arrive; raise ulimit -n"))?;
    Ok((number.into(), Mapping::of(file)?))
}

impl Peer {
    pub async fn connect(context: &Context, owner: ProcId) -> Result<Self, TransportError> {
        let stream = context
            .proc
            .open_stream(owner, SERVICE, Reach::SameHost)
            .await
            .map_err(|error| match error {
                actix_mesh::Error::Io { error, .. }
                    if error.kind() == io::ErrorKind::ConnectionRefused =>
                {
                    TransportError::unsupported("the owner is on another host, or doesn't allow it")
                }
                other => TransportError::of_stream(other),
            })?;
        let socket = FileSocket::new(stream.socket).map_err(TransportError::broken)?;
        let pid = socket
            .peer_of_same_user()
            .map_err(|error| match error.kind() {
                io::ErrorKind::PermissionDenied => TransportError::unsupported(error),
                _ => TransportError::broken(error),
            })?;
        // Opened before the owner answers, so it is the owner's and not that of a later process with its id.
        let process = match pid.map(|pid| (pid, pidfd_open(pid, PidfdFlags::empty()))) {
            None => Err(TransportError::unsupported(
                "the owner is in another process namespace",
            )),
            Some((pid, Ok(descriptor))) => Ok(Process(pid, descriptor)),
            Some((_, Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)))) => {
                return Err(TransportError::broken(error));
            }
            Some((_, Err(error))) => Err(TransportError::unsupported(format!(
                "can't open a pidfd: {error}"
            ))),
        };
        let (_, control) = receive_mapping(&socket)
            .await
            .map_err(TransportError::broken)?;
        let (_, leases) = receive_mapping(&socket)
            .await
            .map_err(TransportError::broken)?;
        let control = Arc::new(Control(control));
        Ok(Self {
            imports: Imports::new(context, owner, control.clone()),
            settings: context.settings.clone(),
            socket,
            asking: Default::default(),
            control,
            leases,
            arenas: [const { OnceLock::new() }; _],
            process,
            denied: OnceLock::new(),
        })
    }

    /// Maps the arena that a handle points into, if it does. An answer to a cancelled request is simply used.
    async fn map_arena_of(&self, handle: &Handle) -> io::Result<()> {
        let arena = self
            .control
            .slot(handle.slot)
            .and_then(|slot| slot.arena(handle.key));
        let Some(wanted) = arena.filter(|arena| {
            self.arenas
                .get(*arena)
                .is_some_and(|mapping| mapping.get().is_none())
        }) else {
            return Ok(());
        };
        let (socket, _asking) = (&self.socket, self.asking.lock().await);
        if self.arenas[wanted].get().is_none() {
            socket.send(wanted as u8, None).await?;
        }
        while self.arenas[wanted].get().is_none() {
            let (arena, mapping) = receive_mapping(socket).await?;
            self.arenas.get(arena).map(|place| place.set(mapping));
        }
        Ok(())
    }

    /// Runs `act` on a range of a handle, under a lease if it writes, and then checks that what it read still holds.
    #[inline]
    fn reach<'a, T>(
        &'a self,
        handle: &Handle,
        write: bool,
        offset: usize,
        len: usize,
        act: impl FnOnce(Target<'a>) -> Result<T, TransportError>,
    ) -> Result<(T, u64), TransportError> {
        let slot = self.control.slot(handle.slot).ok_or(Refusal::Revoked)?;
        let _lease = write.then(|| self.lease(handle.slot));
        let seen = slot.look(handle.key)?;
        if write && !seen.writable {
            return Err(Refusal::ReadOnly.into());
        }
        if handle.offset + handle.len > seen.len {
            return Err(Refusal::OutOfRange.into());
        }
        let start = handle.offset + offset;
        let result = act(match seen.place {
            Place::Address(address) => Target::Address(address + start),
            Place::Arena { arena, offset } => {
                match self.arenas.get(arena).ok_or(Refusal::OutOfRange)?.get() {
                    Some(mapping) => Target::Mapped(
                        mapping
                            .span()
                            .get(offset + start, len)
                            .ok_or(Refusal::OutOfRange)?,
                    ),
                    None => Target::UnmappedArena,
                }
            }
        });
        // This comes first: memory that was revoked and freed meanwhile makes a copy fail in other ways.
        let version = if write {
            seen.version
        } else {
            slot.confirm(handle.key, &seen)?
        };
        Ok((result?, version))
    }

    #[inline]
    fn lease(&self, slot: u32) -> Lease<'_, AtomicU64> {
        loop {
            match Lease::take(self.leases.words(), slot) {
                Some(lease) => return lease,
                None => std::thread::yield_now(),
            }
        }
    }

    #[inline]
    fn copy(&self, op: &Op, piece: &Piece, streaming: bool) -> Outcome {
        if let (Some(demanded), Some(slot)) = (op.demand, self.control.slot(op.remote.slot))
            && slot.version(op.remote.key)? != demanded
        {
            return Err(Refusal::Stale.into());
        }
        let copied = self.reach(&op.remote, op.write, piece.offset, piece.len, |target| {
            match target {
                _ if piece.len == 0 => {}
                _ if op.is_on_device() => self.copy_between_devices(op, piece)?,
                Target::Mapped(remote) => piece.copy(op, remote, streaming),
                Target::Address(address) => self.copy_across(piece.local(op), address, op.write)?,
                Target::UnmappedArena => {
                    return Err(TransportError::broken(
                        "the owner's memory is not mapped yet",
                    ));
                }
            }
            Ok(())
        });
        copied.map(|((), version)| version)
    }

    fn copy_between_devices(&self, op: &Op, piece: &Piece) -> Result<(), TransportError> {
        let mapped = self.imports.get(op)?;
        // SAFETY: `reach` found the range in the exposure, with these rights, and the import holds all of that.
        unsafe {
            mapped.import.copy(
                mapped.offset + piece.remote_offset(op),
                piece.local(op),
                op.write,
            )
        }
        .map_err(TransportError::failed)
    }

    fn copy_across(
        &self,
        local: Span<'_>,
        address: usize,
        write: bool,
    ) -> Result<(), TransportError> {
        let process = self
            .denied
            .get()
            .map_or(self.process.as_ref(), Err)
            .map_err(Clone::clone)?;
        let copied = match write {
            // SAFETY: `reach` found the range in a writable exposure, and holds a lease that keeps the owner from reusing it.
            true => process
                .check_alive(&self.socket)
                .and_then(|()| unsafe { local.write_process(process.0, address) }),
            false => local
                .read_process(process.0, address)
                .and_then(|()| process.check_alive(&self.socket)),
        };
        copied.map_err(|error| match error.raw_os_error() {
            Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => {
                let reason = format!(
                    "the kernel refuses cross-process copies ({error}): the owner is non-dumpable, or ptrace_scope \
                     or seccomp forbids them; memory from alloc needs none"
                );
                self.denied.get_or_init(|| TransportError::unsupported(reason)).clone()
            }
            Some(libc::EFAULT) => TransportError::unsupported("this kind of memory can't be copied across processes"),
            _ => TransportError::broken(format!("a cross-process copy failed: {error}")),
        })
    }
}

impl Channel for Peer {
    fn run(self: Arc<Self>, ops: Ops, stop: CancellationToken) -> BoxFuture<'static, Vec<Outcome>> {
        Box::pin(async move {
            let job = Job::new(
                ops,
                stop,
                &self.settings,
                self.settings.threads,
                INLINE_LIMIT,
            );
            let map_all = async {
                for op in job.ops.iter() {
                    self.map_arena_of(&op.remote).await?;
                }
                self.imports.open(&job.ops).await;
                io::Result::Ok(())
            };
            if let Some(Err(error)) = job.stop.run_until_cancelled(map_all).await {
                job.abandon(&TransportError::broken(error));
            }
            job.run(|job| {
                let this = self.clone();
                async move {
                    job.copy_each(|op, piece, streaming| this.copy(op, piece, streaming))
                        .await
                }
            })
            .await
        })
    }

    fn device_path(&self, op: &Op) -> Option<crate::Path> {
        Imports::is_for(op).then_some(crate::Path::Ipc)
    }

    fn run_now(&self, op: &Op) -> Option<Outcome> {
        Some(self.copy(op, &Piece::all_of(op), false))
    }

    fn apply_now(&self, word: &Handle, op: Atomic) -> Option<Result<u64, Refusal>> {
        let applied = self.reach(word, true, 0, 8, |target| match target {
            Target::Mapped(word) => Ok(Some(word.apply(op).ok_or(Refusal::Unaligned)?)),
            _ => Ok(None),
        });
        match applied {
            Ok((old, _)) => old.map(Ok),
            Err(TransportError::Refused(refusal)) => Some(Err(refusal)),
            Err(_) => None,
        }
    }

    fn prepare<'a>(&'a self, word: &'a Handle) -> BoxFuture<'a, ()> {
        Box::pin(async { drop(self.map_arena_of(word).await) })
    }
}
