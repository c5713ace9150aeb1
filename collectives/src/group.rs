//! The public face of a group.

use std::{fmt, sync::Arc, time::Duration};

use actix_mesh::{Proc, ProcId};
use actix_rdma::{Region, Transport};
use futures_util::future::BoxFuture;
use tracing::Instrument;

use crate::{
    Algorithm, Array, Error, Received, Reduction, Source, Work,
    collective::{self, Call},
    context::{DEFAULT_TIMEOUT, OpContext},
    member::Member,
    tagged,
    work::Output,
};

/// One rank's handle to a group of procs. Clones are cheap and work on any thread; dropping the
/// last leaves the group.
///
/// Each method starts its op at once, and gives the [`Work`] to wait on. Until that ends, don't
/// change the op's inputs or use its outputs. Every rank must call the same collectives in the same
/// order; they run one after another.
///
/// Memory may be a GPU's. An op waits for the work that is queued on its memory's streams at the
/// call, and for no later work. Once it has ended, its outputs are in place for every stream.
///
/// ```
/// # use actix_collectives::{Array, Group, Source};
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(actix_rdma::Rdma::default()).start().await?;
/// let group = Group::join(&proc, &[proc.id()], "alone").await?;
/// let inbox = Array::from_slice(&[0u32; 4]);
/// let receive = group.recv(Source::Any, 7, &inbox);
/// group.send(0, 7, &Array::from_slice(&[1u32, 2])).await?;
/// assert_eq!(receive.await?.len, 8);
/// assert_eq!(inbox.to_vec::<u32>()?, [1, 2, 0, 0]);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Group {
    member: Arc<Member>,
    timeout: Duration,
    algorithm: Algorithm,
    label: Option<Arc<str>>,
}

/// A group about to be joined. Await it, on any executor, for the [`Group`].
#[must_use = "nothing happens until this is awaited"]
#[derive(Debug)]
pub struct Join {
    proc: Proc,
    procs: Vec<ProcId>,
    name: String,
    timeout: Duration,
}

impl Join {
    /// Sets how long to wait for the other ranks, and the group's timeout for ops. The default is
    /// 30 minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }
}

impl IntoFuture for Join {
    type Output = Result<Group, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let (member, _join_guard) = Member::new(&self.proc, &self.procs, &self.name).await?;
            let group = Group {
                member,
                timeout: self.timeout,
                algorithm: Algorithm::Auto,
                label: None,
            };

            group
                .start(|member, ctx| async move { member.meet_all(&ctx).await })
                .await?;
            Ok(group)
        })
    }
}

impl Group {
    /// Forms a group with the other `procs`, which must all join with the same name and list. A
    /// proc's rank is its place in the list. For a [`ProcMesh`](actix_mesh::ProcMesh), or a slice
    /// of one, pass its `values()`.
    ///
    /// The procs need the [`Rdma`](actix_rdma::Rdma) plugin. Each join makes a new group, even
    /// under a name in use, but it fails while another join of this proc with the same name and
    /// list is in progress.
    pub fn join(proc: &Proc, procs: &[ProcId], name: &str) -> Join {
        Join {
            proc: proc.clone(),
            procs: procs.to_vec(),
            name: name.to_owned(),
            timeout: DEFAULT_TIMEOUT,
        }
    }

    /// This proc's rank.
    pub fn rank(&self) -> usize {
        self.member.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.member.size()
    }

    /// The bytes that this rank has read from other ranks over `transport`, in this group alone.
    /// Payloads that travel inline don't count. In a fork it is zero.
    pub fn bytes_read(&self, transport: Transport) -> u64 {
        if self.member.runtime().is_err() {
            return 0;
        }
        let bytes_read = self.member.bytes_read.lock();
        bytes_read.get(&transport).copied().unwrap_or(0)
    }

    /// A handle to the same group whose ops have this deadline, counted from their call.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self {
            timeout,
            ..self.clone()
        }
    }

    /// A handle to the same group whose all-reduce uses this algorithm.
    pub fn with_algorithm(&self, algorithm: Algorithm) -> Self {
        Self {
            algorithm,
            ..self.clone()
        }
    }

    /// A handle to the same group whose collectives fail as [`Error::Mismatch`] unless all ranks
    /// give this label. It can name what a [`Dtype`](crate::Dtype) can't, such as the format of
    /// elements that move as bytes.
    pub fn with_label(&self, label: &str) -> Self {
        Self {
            label: Some(label.into()),
            ..self.clone()
        }
    }

    /// Starts an op that is not a collective.
    fn start<T: Output, F>(&self, op: impl FnOnce(Arc<Member>, OpContext) -> F) -> Work<T>
    where
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let Ok(runtime) = self.member.runtime() else {
            return Work::forked(self.rank());
        };

        let ctx = OpContext::new(self.rank(), self.timeout, Arc::default());
        let signal = ctx.signal.clone();
        Work::start(runtime, self.rank(), signal, op(self.member.clone(), ctx))
    }

    /// Starts a collective. One whose arguments were refused starts too, to fail the other ranks.
    fn collective(&self, call: Result<Call, Error>) -> Work<()> {
        let call = call.and_then(|mut call| {
            call.mark_streams(&self.member)?;
            call.signature.label = self.label.as_deref().map(str::to_owned);
            Ok(call)
        });

        collective::start(&self.member, self.timeout, call)
    }

    /// Sends `data` to a rank. Sends to one rank with one tag are received in the order of the
    /// calls.
    ///
    /// Up to [`INLINE_LIMIT`](crate::INLINE_LIMIT) bytes go inline, and the send ends once the
    /// peer's proc holds them. A larger send, or one to a rank that holds 4 MiB of this one's
    /// already, ends once it has been received.
    ///
    /// A GPU's memory, or pinned memory, is copied within the call, which blocks until the work on
    /// its stream has finished.
    pub fn send(&self, to: usize, tag: u64, data: impl Into<Region>) -> Work<()> {
        let data = data.into();
        self.start(|member, ctx| async move {
            let observed = member.observe("send");
            let sending = tagged::send(&member, to, tag, &data, &ctx);

            let sent = sending.instrument(observed.span.clone()).await;
            observed.end(&ctx.moved, sent.as_ref().err());
            sent
        })
    }

    /// Receives the oldest message with this tag from a rank, a set of ranks or [`Source::Any`],
    /// into the start of `into`. It fails once all the ranks that it could come from are gone.
    ///
    /// The deadline and a cancel end only the wait for a message. One that has matched is read to
    /// its end.
    pub fn recv(
        &self,
        from: impl Into<Source>,
        tag: u64,
        into: impl AsRef<Region>,
    ) -> Work<Received> {
        let from = from.into();
        let into = into.as_ref().clone();

        self.start(|member, ctx| async move {
            let observed = member.observe("recv");
            let receiving = tagged::receive(&member, from, tag, &into, &ctx);

            let received = receiving.instrument(observed.span.clone()).await;
            observed.end(&ctx.moved, received.as_ref().err());
            received
        })
    }

    /// Ends once every rank has called it.
    pub fn barrier(&self) -> Work<()> {
        self.collective(Ok(Call::barrier()))
    }

    /// Gives every rank's `data` the root's contents.
    pub fn broadcast(&self, data: &Array, root: usize) -> Work<()> {
        self.collective(Call::broadcast(&self.member, data, root))
    }

    /// Combines the ranks' `data` into the root's. The others' stay as they are.
    pub fn reduce(&self, data: &Array, reduction: Reduction, root: usize) -> Work<()> {
        self.collective(Call::reduce(&self.member, data, reduction, root))
    }

    /// Combines the ranks' `data` in place. All ranks end with the same bits.
    pub fn all_reduce(&self, data: &Array, reduction: Reduction) -> Work<()> {
        let call = Call::all_reduce(&self.member, data, reduction, self.algorithm);
        self.collective(call)
    }

    /// Copies rank `i`'s `input` to `outputs[i]` on every rank. The ranks' lengths may differ.
    pub fn all_gather(&self, input: &Array, outputs: &[Array]) -> Work<()> {
        self.collective(Call::all_gather(&self.member, input, outputs))
    }

    /// Combines all ranks' `inputs[i]` into rank `i`'s `output`. The parts' lengths may differ.
    pub fn reduce_scatter(
        &self,
        inputs: &[Array],
        output: &Array,
        reduction: Reduction,
    ) -> Work<()> {
        let call = Call::reduce_scatter(&self.member, inputs, output, reduction);
        self.collective(call)
    }

    /// Copies rank `i`'s `input` to the root's `outputs[i]`. Other ranks' `outputs` are ignored.
    pub fn gather(&self, input: &Array, outputs: &[Array], root: usize) -> Work<()> {
        self.collective(Call::gather(&self.member, input, outputs, root))
    }

    /// Copies the root's `inputs[i]` to rank `i`'s `output`. Other ranks' `inputs` are ignored.
    pub fn scatter(&self, inputs: &[Array], output: &Array, root: usize) -> Work<()> {
        self.collective(Call::scatter(&self.member, inputs, output, root))
    }

    /// Copies rank `i`'s `inputs[j]` to rank `j`'s `outputs[i]`. Each part has its own length.
    pub fn all_to_all(&self, inputs: &[Array], outputs: &[Array]) -> Work<()> {
        self.collective(Call::all_to_all(&self.member, inputs, outputs))
    }

    /// Stands in for a collective that this rank can't call, and fails it on every rank with
    /// `reason`.
    ///
    /// Call it in place of the collective when this rank can't build the arguments. The others then
    /// get [`Error::Invalid`] at once, and don't wait for their timeout. It counts as one
    /// collective, so the ranks stay in step and the group can go on.
    ///
    /// ```
    /// # use actix_collectives::{Error, Group};
    /// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
    /// # let proc = actix_mesh::Proc::builder().plugin(actix_rdma::Rdma::default()).start().await?;
    /// # let group = Group::join(&proc, &[proc.id()], "alone").await?;
    /// let refused = group.refuse("the loader is empty").await;
    /// assert!(matches!(refused, Err(Error::Invalid { rank: 0, .. })));
    ///
    /// group.barrier().await?;
    /// # Ok(()) }
    /// ```
    pub fn refuse(&self, reason: &str) -> Work<()> {
        self.collective(Err(self.member.invalid(reason)))
    }

    /// Leaves the group now, which fails this rank's pending ops and the peers' ops that need it.
    /// The work ends once the peers hold all that was sent to them. Wait for it, or for
    /// [`Proc::stop`], before the process exits.
    pub fn leave(&self) -> Work<()> {
        self.start(|member, ctx| async move {
            member.leave();
            member.flush(&ctx).await
        })
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Group({:?}, rank {} of {})",
            self.member.name(),
            self.rank(),
            self.size()
        )
    }
}
