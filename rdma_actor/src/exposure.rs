//! The owner's hold on exposed memory.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use crate::{
    Buffer, Error, ErrorKind, Handle, Memory, Region, cuda::DeviceBuffer, engine::Engine,
    memory::region_of, table::Entry,
};

/// Revokes when dropped.
struct Claim {
    engine: Arc<Engine>,
    entry: Arc<Entry>,
    /// Counts the updates begun and committed.
    steps: AtomicU64,
    revokes: bool,
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.revokes {
            self.engine.retire(&self.entry);
        }
    }
}

impl Claim {
    /// A fork shares the version word with its parent, and must leave it alone.
    fn change_version_word(&self, change: impl FnOnce(u64) -> u64) -> u64 {
        if self.engine.check_not_forked().is_ok() {
            self.entry.change_version_word(change)
        } else {
            0
        }
    }

    async fn begin_update(&self) {
        /// Nothing has changed yet, so a cancelled wait takes the update back, unless another has come since.
        struct Undo<'a> {
            claim: &'a Claim,
            word: u64,
            step: u64,
        }
        impl Drop for Undo<'_> {
            fn drop(&mut self) {
                self.claim.change_version_word(|word| {
                    if self.claim.steps.load(SeqCst) == self.step {
                        self.word
                    } else {
                        word
                    }
                });
            }
        }
        if self.entry.writable || self.engine.check_not_forked().is_err() {
            return;
        }
        let mut undo = Undo {
            claim: self,
            word: 0,
            step: 0,
        };
        self.change_version_word(|word| {
            (undo.word, undo.step) = (word, self.steps.fetch_add(1, SeqCst) + 1);
            word | 1
        });
        self.entry.unpinned().await;
        std::mem::forget(undo);
    }

    fn commit(&self) -> u64 {
        self.steps.fetch_add(1, SeqCst);
        self.change_version_word(|word| (word | 1) + 1) / 2
    }

    fn commit_when_ready(&self, region: &Region) -> Result<u64, Error> {
        self.engine.check_not_forked()?;
        if self.entry.writable {
            return Err(ErrorKind::Invalid(
                "a writable exposure has no versions; expose it read-only".into(),
            )
            .into());
        }
        region.synchronize().map(|()| self.commit())
    }
}

/// Memory that peers can reach through its [`Handle`]. Dropping it revokes the handle.
///
/// ```
/// # use actix_rdma::*;
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(Rdma::default()).start().await?;
/// # let rdma = Rdma::of(&proc)?;
/// let mut weights = rdma.expose(rdma.alloc(2)?).await?;
/// let mut next = weights.update().await;
/// next.copy_from_slice(&[1, 2]);
/// assert_eq!(next.commit(), 1);
/// assert_eq!(&weights.revoke().await?[..], [1, 2]);
/// # Ok(()) }
/// ```
///
/// An exposed [`Buffer`] can be read here at any time, but changed only through [`update`](Self::update):
///
/// ```compile_fail,E0594
/// # async fn change(mut weights: actix_rdma::Exposure<actix_rdma::Buffer>) {
/// weights[0] = 1;
/// # }
/// ```
///
/// Memory that peers may write is a [`Region`], which can't be borrowed at all:
///
/// ```compile_fail,E0608
/// # async fn peek(rdma: actix_rdma::RdmaClient) {
/// let gradients = rdma.expose_writable(rdma.alloc(8).unwrap()).await.unwrap();
/// println!("{}", gradients[0]);
/// # }
/// ```
#[must_use = "dropping an exposure revokes its handle"]
pub struct Exposure<M = Buffer> {
    claim: Claim,
    memory: M,
}

impl<M: Memory> Exposure<M> {
    pub(crate) fn new(
        engine: &Arc<Engine>,
        memory: M,
        writable: bool,
    ) -> Result<Self, crate::Failed<M>> {
        let region = region_of(&memory);
        let entry =
            engine
                .check_not_forked()
                .and_then(|()| match writable && !region.is_writable() {
                    true => Err(ErrorKind::ReadOnly.into()),
                    false => region
                        .synchronize()
                        .and_then(|()| engine.context.table.insert(region.clone(), writable)),
                });
        match entry {
            Ok(entry) => Ok(Self {
                claim: Claim {
                    engine: engine.clone(),
                    entry,
                    steps: AtomicU64::new(0),
                    revokes: true,
                },
                memory,
            }),
            Err(error) => Err(crate::Failed { error, memory }),
        }
    }

    /// A handle to all of it.
    pub fn handle(&self) -> Handle {
        self.claim.entry.handle(self.claim.engine.context.proc.id())
    }

    /// The engine keeps the memory, until its handle is released or the proc stops.
    pub(crate) fn leave_to_engine(mut self) -> Handle {
        self.claim.revokes = false;
        self.handle()
    }

    /// The last committed version. It starts at 0, and stays there if peers may write.
    pub fn version(&self) -> u64 {
        self.claim.entry.version_word() / 2
    }

    /// Begins a new version. Reads fail as [`Stale`](ErrorKind::Stale) until it is committed.
    ///
    /// It waits only for copies that this process is making, a chunk at most, and never for a peer.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, nothing has changed.
    pub async fn update(&mut self) -> Update<'_, M> {
        self.claim.begin_update().await;
        Update(self)
    }

    /// Ends the exposure now, and gives the memory back once nothing more can land in it.
    ///
    /// If a stalled peer keeps that from being proven by the default deadline, the error is
    /// [`Quarantined`](ErrorKind::Quarantined), and the manager keeps the memory until it is.
    pub fn revoke(self) -> impl Future<Output = Result<M, Error>> + Send {
        self.revoke_by(None)
    }

    /// [`revoke`](Self::revoke) with a deadline of its own.
    pub fn revoke_within(self, limit: Duration) -> impl Future<Output = Result<M, Error>> + Send {
        self.revoke_by(Some(limit))
    }

    fn revoke_by(self, limit: Option<Duration>) -> impl Future<Output = Result<M, Error>> + Send {
        let (revoked, memory) = (
            self.claim.engine.revoke(&self.claim.entry, limit),
            self.memory,
        );
        async { revoked.await.map(|()| memory) }
    }
}

impl Exposure<Region> {
    /// The memory.
    pub fn region(&self) -> &Region {
        &self.memory
    }

    /// [`update`](Self::update) with no guard, for a change that doesn't fit in one scope. One update runs at a time.
    pub async fn begin_update(&self) {
        self.claim.begin_update().await;
    }

    /// Publishes what the memory holds now as the next version, as an [`Update`]'s `commit` does.
    pub fn commit_update(&self) -> Result<u64, Error> {
        self.claim.commit_when_ready(&self.memory)
    }
}

impl Deref for Exposure<DeviceBuffer> {
    type Target = DeviceBuffer;

    fn deref(&self) -> &DeviceBuffer {
        &self.memory
    }
}

impl Deref for Exposure<Buffer> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory
    }
}

impl<M: Memory> fmt::Debug for Exposure<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Exposure").field(&self.handle()).finish()
    }
}

/// An exposure that is being changed. For a [`Buffer`] it derefs to the bytes.
///
/// No borrow from before it lasts into it:
///
/// ```compile_fail,E0502
/// # async fn change(mut weights: actix_rdma::Exposure) {
/// let old = &weights[..];
/// weights.update().await.commit();
/// println!("{old:?}");
/// # }
/// ```
///
/// And none from it lasts beyond its commit:
///
/// ```compile_fail,E0505
/// # async fn change(mut weights: actix_rdma::Exposure) {
/// let mut next = weights.update().await;
/// let bytes = &mut next[..];
/// next.commit();
/// bytes[0] = 1;
/// # }
/// ```
#[must_use = "readers stay stale until an update is committed"]
pub struct Update<'a, M = Buffer>(&'a mut Exposure<M>);

impl Update<'_, Buffer> {
    /// Publishes the new version, and returns its number.
    pub fn commit(self) -> u64 {
        self.0.claim.commit()
    }
}

impl Update<'_, Region> {
    /// Publishes the new version, and returns its number. A writable exposure has no versions, and fails.
    ///
    /// For CUDA's memory it first blocks until the work on its stream has finished. If that fails, readers stay stale.
    pub fn commit(self) -> Result<u64, Error> {
        self.0.commit_update()
    }

    /// The memory.
    pub fn region(&self) -> &Region {
        &self.0.memory
    }
}

impl Update<'_, DeviceBuffer> {
    /// Blocks until the work on the buffer's stream has finished, publishes the new version, and returns its number.
    /// If that work fails, readers stay stale.
    pub fn commit(self) -> Result<u64, Error> {
        self.0.claim.commit_when_ready(region_of(&self.0.memory))
    }

    /// Uploads `bytes` to `offset`.
    pub fn write_at(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.0.memory.write_at(offset, bytes)
    }
}

impl Deref for Update<'_, DeviceBuffer> {
    type Target = DeviceBuffer;

    fn deref(&self) -> &DeviceBuffer {
        &self.0.memory
    }
}

impl Deref for Update<'_, Buffer> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0.memory
    }
}

impl DerefMut for Update<'_, Buffer> {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0.memory
    }
}
