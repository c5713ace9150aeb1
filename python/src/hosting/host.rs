//! The actor on every Python proc that starts the other actors.

use actix::{Actor, Context, Handler, ResponseFuture};
use actix_mesh::{BoxError, Plugin, Proc, remote};
use bytes::Bytes;
use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio::{runtime, sync::oneshot};

use super::{
    mailbox,
    messages::{Description, SetTorchrunEnv, StartActor, Unbuilt},
};
use crate::{
    activity::{Activity, RunningCall},
    callback::call,
    logging::log_for_actor,
    pickle,
};

/// The name under which a proc exports its [`Host`].
pub(crate) const HOST: &str = "$python";

const ONLY_GROUPS: &str = "this proc serves only torch.distributed groups";
const EXITING: &str = "its interpreter is exiting";

/// The plugin that lets a proc host Python actors.
pub(crate) struct Hosting {
    /// Asked at each request. A proc that only groups use must run nobody's code.
    pub may_host: fn(&Proc) -> bool,
}

impl Plugin for Hosting {
    async fn start(&self, proc: Proc) -> Result<(), BoxError> {
        let host = Host {
            proc: proc.clone(),
            may_host: self.may_host,
        };
        proc.export(HOST, host.start())?;
        Ok(())
    }
}

pub(crate) struct Host {
    proc: Proc,
    may_host: fn(&Proc) -> bool,
}

impl Actor for Host {
    type Context = Context<Self>;
}

impl Handler<StartActor> for Host {
    type Result = ResponseFuture<Result<(), Unbuilt>>;

    fn handle(&mut self, start: StartActor, _: &mut Context<Self>) -> Self::Result {
        if !(self.may_host)(&self.proc) {
            return Box::pin(async { Err(Unbuilt::Refused(ONLY_GROUPS.to_owned())) });
        }

        let (report, built) = oneshot::channel();
        let request = StartRequest {
            proc: self.proc.clone(),
            io: runtime::Handle::current(),
            name: start.name,
            rank: start.rank,
            recipe: start.recipe.into(),
            report: Mutex::new(Some(report)),
            building: Mutex::default(),
        };

        // This is the I/O thread, which must not wait for the GIL.
        let handed_over = tokio::task::spawn_blocking(move || {
            Python::try_attach(|py| start_thread(py, request).map_err(|error| error.to_string()))
        });

        Box::pin(async {
            if let Ok(Some(Err(reason))) = handed_over.await {
                return Err(Unbuilt::Refused(reason));
            }
            match built.await {
                Ok(outcome) => outcome,
                Err(_dropped) => Err(Unbuilt::Refused(EXITING.to_owned())),
            }
        })
    }
}

impl Handler<SetTorchrunEnv> for Host {
    type Result = ResponseFuture<Result<(), String>>;

    fn handle(&mut self, request: SetTorchrunEnv, _: &mut Context<Self>) -> Self::Result {
        if !(self.may_host)(&self.proc) {
            return Box::pin(async { Err(ONLY_GROUPS.to_owned()) });
        }

        let set_env = |py: Python<'_>| {
            let set_env = py.import("actix_mesh._torchrun")?.getattr("set_env")?;
            call(&set_env, (request.variables,)).map(drop)
        };
        let set = tokio::task::spawn_blocking(move || {
            Python::try_attach(|py| set_env(py).map_err(|error| error.to_string()))
        });

        Box::pin(async {
            match set.await {
                Ok(Some(outcome)) => outcome,
                _ => Err(EXITING.to_owned()),
            }
        })
    }
}

remote!(Host as "python::Host": StartActor, SetTorchrunEnv);

/// Has Python start the actor's thread.
fn start_thread(py: Python<'_>, request: StartRequest) -> PyResult<()> {
    let start = py.import("actix_mesh._serving")?.getattr("start")?;
    call(&start, (request,))?;
    Ok(())
}

/// An actor that this proc has been asked to start, and the way back to its spawner.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(super) struct StartRequest {
    proc: Proc,
    /// The runtime of the proc's I/O thread.
    io: runtime::Handle,
    #[pyo3(get)]
    name: String,
    #[pyo3(get)]
    rank: usize,
    recipe: Mutex<Bytes>,
    report: Mutex<Option<oneshot::Sender<Result<(), Unbuilt>>>>,
    building: Mutex<Option<RunningCall>>,
}

impl StartRequest {
    /// Answers the spawner. Only the first answer counts.
    fn report(&self, outcome: Result<(), Unbuilt>) {
        self.building.lock().take();
        if let Some(report) = self.report.lock().take() {
            let _nobody_waits = report.send(outcome);
        }
    }
}

#[pymethods]
impl StartRequest {
    /// Unpickles the recipe, and frees its bytes, which may be many.
    fn take_recipe<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let recipe = std::mem::take(&mut *self.recipe.lock());
        pickle::loads(py, &recipe)
    }

    /// Gives this thread the actor's mailbox. If that fails, the spawner is told why.
    fn open_mailbox(&self) -> bool {
        log_for_actor(&self.name, self.rank);
        let activity = Activity::new(&self.name);
        *self.building.lock() = Some(activity.begin("__init__".into()));

        match mailbox::open(&self.proc, activity, self.io.clone()) {
            Ok(()) => true,
            Err(error) => {
                self.report(Err(Unbuilt::Refused(error.to_string())));
                false
            }
        }
    }

    fn succeed(&self) {
        self.report(Ok(()));
    }

    fn fail(&self, error: Description) {
        self.report(Err(Unbuilt::Raised(error.into())));
    }
}
