//! Copies that a device makes by itself: strided, casting, and many with one wait.

use std::{fmt, sync::Arc};

use super::{peer::Peer, state::Engine};
use crate::{
    Error, ErrorKind, Handle, Path, RdmaClient, Region, Transport,
    memory::{Change, DeviceMemory, End, Ending, PendingWork, SpanCopy, Strided, resolve},
    table::Refusal,
    transport::{Channel, Op, OpenExposure, TransportError},
};

/// A list of copies, each of which has at least one end on a GPU.
///
/// A copy is one call of the driver, whatever its shape, and each GPU is waited for once. Races and
/// exposures are as for [`Region::write_at`]. A strided copy whose two ends share bytes races with
/// itself.
///
/// ```no_run
/// use actix_rdma::{DeviceCopies, Float, Pitched, Planes, Region, Rows, Strided};
///
/// /// The right half of a 4 x 8 matrix of `f32`, as `bf16`.
/// fn right_half(matrix: &Region, half: &Region) -> Result<(), actix_rdma::Error> {
///     let rows = Rows {
///         count: 4,
///         len: 4,
///         from: Pitched { offset: 16, pitch: 32 },
///         to: Pitched { offset: 0, pitch: 8 },
///     };
///     let cast = Some((Float::F32, Float::BF16));
///
///     let mut copies = DeviceCopies::new();
///     assert!(copies.add(half, matrix, Strided { rows, planes: Planes::ONE, cast })?);
///     copies.run()
/// }
/// ```
#[derive(Default)]
pub struct DeviceCopies(Vec<Planned>);

struct Planned {
    to: Region,
    from: Source,
    shape: Strided,
}

enum Source {
    Local(Region),
    Remote(Arc<Remote>),
}

/// An exposure that is mapped for the destination's device.
struct Remote {
    engine: Arc<Engine>,
    owner: Arc<Peer>,
    channel: Arc<dyn Channel>,
    transport: Transport,
    /// Its local end only tells the device.
    op: Op,
}

impl Remote {
    fn open(&self) -> Result<Box<dyn OpenExposure + '_>, Error> {
        self.engine.check_not_forked()?;
        let verdict = self.owner.check_no_verdict();
        verdict.map_err(|kind| self.error(kind))?;

        self.channel.open_to_device(&self.op).map_err(|error| {
            self.error(match error {
                TransportError::Refused(refusal) => refusal.into(),
                // What has been mapped stays so, for as long as it is exposed.
                _ => ErrorKind::Revoked,
            })
        })
    }

    /// The handle's range of the exposure.
    fn part_of<'a>(&self, open: &'a dyn OpenExposure) -> Result<End<'a>, Error> {
        let whole = open.memory();
        match whole.span.get(self.op.remote.offset, self.op.remote.len) {
            Some(span) => Ok(End { span, ..whole }),
            None => Err(self.error(Refusal::OutOfRange.into())),
        }
    }

    fn error(&self, kind: ErrorKind) -> Error {
        Error::about(kind, self.op.remote.owner, Some(self.transport))
    }
}

impl Planned {
    fn device(&self) -> Option<&dyn DeviceMemory> {
        match &self.from {
            Source::Local(from) => self.to.device().or(from.device()),
            Source::Remote(_) => self.to.device(),
        }
    }

    fn check(&self, source_len: usize) -> Result<(), Error> {
        if !self.to.is_writable() {
            return Err(ErrorKind::ReadOnly.into());
        }
        resolve(..self.shape.destination_end(), self.to.len())?;
        resolve(..self.shape.source_end(), source_len)?;
        Ok(())
    }

    fn with_source<'a>(&'a self, from: End<'a>) -> SpanCopy<'a> {
        SpanCopy {
            to: self.to.end(),
            from,
            shape: self.shape,
        }
    }

    fn is_possible(&self, from: End<'_>) -> bool {
        let needs_no_kernel = self.shape.cast.is_none() || self.shape.bytes() == 0;
        let can_cast = |device: &dyn DeviceMemory| device.can_cast(&self.with_source(from));
        self.device()
            .is_some_and(|device| needs_no_kernel || can_cast(device))
    }
}

impl DeviceCopies {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Has the driver compile the kernels for a region's GPU, if it hasn't yet. The first cast
    /// there does that otherwise, as it is added. It may block for long, and until the GPU's
    /// running kernels have ended.
    pub fn prepare(region: &Region) {
        if let Some(device) = region.device() {
            device.prepare_kernels();
        }
    }

    /// Adds a copy within this process. It gives false, and adds nothing, if neither end is on a
    /// GPU, or if that can't do the cast. A GPU casts aligned elements, within its own memory and
    /// pinned memory.
    pub fn add(&mut self, to: &Region, from: &Region, shape: Strided) -> Result<bool, Error> {
        let planned = Planned {
            to: to.clone(),
            from: Source::Local(from.clone()),
            shape,
        };
        planned.check(from.len())?;

        let is_possible = planned.is_possible(from.end());
        self.0.extend(is_possible.then_some(planned));
        Ok(is_possible)
    }

    /// Adds a copy from another GPU buffer's exposure, and tells the way that it will take. It
    /// gives `None`, and adds nothing, unless the exposure is mapped for the GPU of `to`. Any read
    /// from the one to the other maps it where that can be done, even an empty read.
    ///
    /// Like a read, the run fails if the exposure is revoked or updated meanwhile, and may have
    /// written anything by then.
    pub fn add_read(
        &mut self,
        rdma: &RdmaClient,
        to: &Region,
        from: &Handle,
        shape: Strided,
    ) -> Result<Option<(Transport, Path)>, Error> {
        let Some((remote, path)) = rdma.engine.remote_for(to, from) else {
            return Ok(None);
        };
        let transport = remote.transport;

        let remote = Arc::new(remote);
        let planned = Planned {
            to: to.clone(),
            from: Source::Remote(remote.clone()),
            shape,
        };
        planned.check(from.len())?;

        let is_possible = remote.open().is_ok_and(|open| {
            let part = remote.part_of(&*open);
            part.is_ok_and(|part| planned.is_possible(part))
        });
        self.0.extend(is_possible.then_some(planned));
        Ok(is_possible.then_some((transport, path)))
    }

    /// Whether it has no copies.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Makes the copies, after the work on their memory's streams, and blocks until they are over.
    /// Those of one GPU are made in order.
    pub fn run(mut self) -> Result<(), Error> {
        let local_sources = self.0.iter().filter_map(|one| match &one.from {
            Source::Local(region) => Some(region),
            Source::Remote(_) => None,
        });
        let destinations = self.0.iter().map(|one| &one.to);
        PendingWork::on(destinations.chain(local_sources))?.wait()?;

        let gpu_of = |one: &Planned| one.device().map(DeviceMemory::index);
        self.0.sort_by_key(gpu_of);

        let changes: Vec<_> = self
            .0
            .iter()
            .map(|one| Change::begin(&one.to, None))
            .collect();
        let mut by_gpu = self.0.chunk_by(|one, next| gpu_of(one) == gpu_of(next));
        let copied = by_gpu.try_for_each(run_on_one_gpu);

        for (change, one) in changes.into_iter().zip(&self.0) {
            change.end(&one.to, Ending::Uncommitted);
        }
        copied
    }
}

fn run_on_one_gpu(all: &[Planned]) -> Result<(), Error> {
    let mut opened = Vec::new();
    for one in all {
        if let Source::Remote(remote) = &one.from {
            opened.push((one, remote, remote.open()?));
        }
    }

    let mut exposures = opened.iter().map(|(_, _, open)| &**open);
    let mut copies = Vec::with_capacity(all.len());
    for one in all {
        copies.push(one.with_source(match &one.from {
            Source::Local(region) => region.end(),
            Source::Remote(remote) => remote.part_of(exposures.next().expect("it was opened"))?,
        }));
    }

    let device = all[0].device().expect("each copy has a device");
    let copied = device.copy(&copies);

    for (one, remote, open) in &opened {
        let confirmed = open.confirm();

        let counters = &remote.engine.counters;
        if confirmed.is_ok() && copied.is_ok() {
            counters.count_success(remote.transport, false, one.shape.bytes());
        } else {
            counters.count_failure(Some(remote.transport), false);
        }
        confirmed.map_err(|refusal| remote.error(refusal.into()))?;
    }
    Ok(copied?)
}

impl Engine {
    /// The way that a read between two GPUs would take, if that is known and is direct.
    fn remote_for(self: &Arc<Self>, to: &Region, from: &Handle) -> Option<(Remote, Path)> {
        if !from.on_device || !to.is_on_device() {
            return None;
        }

        self.check_not_forked().ok()?;
        let peer = self.known_peer(from.owner)?;
        let preferred = peer.preferred(&self.base)?;
        let op = Op {
            remote: from.clone(),
            local: to.clone(),
            write: false,
            demand: None,
        };

        let path = preferred.channel.device_path(&op)?;
        let remote = Remote {
            engine: self.clone(),
            owner: peer.clone(),
            channel: preferred.channel.clone(),
            transport: preferred.transport,
            op,
        };
        Some((remote, path))
    }
}

impl fmt::Debug for DeviceCopies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceCopies({})", self.0.len())
    }
}
