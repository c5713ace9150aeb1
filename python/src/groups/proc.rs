//! The procs that groups run on.
//!
//! A group runs on a proc that is running already, if its ranks have procs that can reach each
//! other. The rendezvous, in Python, decides that. This module lists the candidates for it, probes
//! them, and starts a proc when none will do.
//!
//! Each group holds a share in its proc. The process's own proc and its spare are also held by the
//! process. Any other proc stops with its last group.

use std::{
    convert::Infallible,
    sync::{Arc, Weak},
};

use actix_mesh::{Proc, ProcBuilder, ProcId, plugin::ProcExt};
use actix_mesh_runtime::PerProcess;
use actix_rdma::{Rdma, Transport};
use futures_util::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;
use pyo3::prelude::*;
use rustix::process::{PTracer, Pid, set_ptracer};

use super::group::Group;
use crate::{
    convert::{parse_ids, seconds},
    error::OrRaise,
    future::{Future, block_on},
    logging::forward_records,
    process::{self, Origin},
    watching::Watching,
};

/// How many handshakes one rank makes at a time when it probes its peers.
const PROBES_AT_ONCE: usize = 8;

/// The procs that groups have started, oldest first.
static STARTED: PerProcess<Mutex<Vec<Weak<Proc>>>> = PerProcess::new();

/// A proc of this process on which a group could run. It keeps the proc running.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(super) struct GroupProc {
    proc: Arc<Proc>,
    /// Procs for which this is the same are expected to hold the same secret.
    #[pyo3(get)]
    secret_id: String,
}

#[pymethods]
impl GroupProc {
    /// The procs whose settings are those that a new one would get. Those that groups have started
    /// come first, so that later groups use the same links.
    #[staticmethod]
    fn running() -> Vec<Self> {
        let mut procs = Vec::new();
        if let Some(started) = STARTED.get() {
            procs.extend(started.lock().iter().filter_map(Weak::upgrade));
        }
        procs.extend(process::settled_proc());

        let mut current = Vec::new();
        for proc in procs {
            if let Some(secret_id) = Origin::current_secret_id(&proc) {
                current.push(Self { proc, secret_id });
            }
        }
        current
    }

    /// Starts a proc. `parent` is the process that `multiprocessing` started this one from. An
    /// empty `secret` stands for the one that the user's programs on this host share.
    ///
    /// `may_be_own` says that the address and the secret are fit for a proc that hosts actors. If
    /// the process has none yet, the new one is then its spare.
    #[staticmethod]
    fn start(
        py: Python<'_>,
        bind: &str,
        secret: &str,
        secret_id: String,
        parent: Option<u32>,
        may_be_own: bool,
    ) -> PyResult<Self> {
        let origin = Origin::now(secret_id.clone());
        let configure = |builder: ProcBuilder| {
            let builder = builder.bind(bind).secret(secret).user_secret();
            builder.launcher_pid(parent)
        };

        let proc = if may_be_own && process::has_no_proc() {
            process::start_spare(py, configure)?
        } else {
            forward_records(py)?;
            let builder = configure(Proc::builder().plugin(Watching).plugin(Rdma::default()));
            Arc::new(py.detach(|| block_on(builder.start())).or_raise(py)?)
        };
        origin.record(&proc);

        let mut started = STARTED.get_or_init(Mutex::default).lock();
        started.retain(|other| other.strong_count() > 0);
        started.push(Arc::downgrade(&proc));
        drop(started);

        Ok(Self { proc, secret_id })
    }

    #[getter]
    fn id(&self) -> String {
        self.proc.id().to_string()
    }

    /// Whether the address that it announces is of use only on this host.
    #[getter]
    fn is_loopback(&self) -> bool {
        self.proc.id().address().ip().is_loopback()
    }

    /// Finds out whether it can talk to all of these other procs.
    fn reaches(&self, py: Python<'_>, ids: Vec<String>) -> PyResult<Future> {
        let proc = Proc::clone(&self.proc);
        let probes = stream::iter(parse_ids(&ids)?)
            .map(move |peer| probe(proc.clone(), peer))
            .buffer_unordered(PROBES_AT_ONCE);

        let all = probes.all(std::future::ready).map(Ok::<_, Infallible>);
        Future::spawn(py, all, |_, reaches_all| Ok(reaches_all))
    }

    /// Forms a group of the procs `ids`, which include this one. `parent` is as for `start`.
    fn join(
        &self,
        py: Python<'_>,
        ids: Vec<String>,
        name: &str,
        timeout: f64,
        parent: Option<u32>,
    ) -> PyResult<Future> {
        let procs = parse_ids(&ids)?;
        let timeout = seconds(Some(timeout))?.unwrap_or_default();
        if let Some(parent) = parent {
            allow_siblings_to_copy(&self.proc, parent);
        }

        let join = actix_collectives::Group::join(&self.proc, &procs, name).timeout(timeout);
        let proc = self.proc.clone();
        Future::spawn(py, join.into_future(), |py, group| {
            Group::new(py, group, proc)
        })
    }
}

/// Whether `proc` can talk to `peer`.
///
/// A link that is refused ends in a verdict of death, which is final. So the first contact is a
/// handshake of its own, whose failure leaves no trace.
async fn probe(proc: Proc, peer: ProcId) -> bool {
    if proc.linked_since(peer).is_none() {
        let answered = proc.connect(peer.address()).await;
        if !answered.is_ok_and(|listener| listener == peer) {
            return false;
        }
    }

    // A peer that was once silent for too long stays dead to this proc, though it may answer now.
    proc.ended(peer).now_or_never().is_none()
}

/// Lets the other children of `parent` read this process's memory, where the kernel restricts that.
///
/// `shm` does so itself on a proc that was started for a group. One that was started for actors
/// knew of no such parent, and has named only its own process.
fn allow_siblings_to_copy(proc: &Proc, parent: u32) {
    let names_itself = proc.launcher_pid() == std::process::id();
    let has_shm = Rdma::of(proc).is_ok_and(|rdma| rdma.transports().contains(&Transport::Shm));

    if names_itself
        && has_shm
        && let Some(parent) = Pid::from_raw(parent as i32)
        && !parent.is_init()
    {
        let _no_such_restriction = set_ptracer(PTracer::ProcessID(parent));
    }
}
