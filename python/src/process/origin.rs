//! What a proc was started with, which decides whether something that comes later may share it.

use std::{collections::BTreeMap, env, ffi::OsString, sync::Arc};

use actix_mesh::{BoxError, Plugin, Proc, ProcId, plugin::ProcExt};

/// The id of the secret in `ACTIX_MESH_SECRET`. `actix_mesh/torch/_secrets.py` has it too.
const USER_SECRET_ID: &str = "user";

/// The `ACTIX_MESH_*` and `ACTIX_RDMA_*` variables that are set.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Settings(BTreeMap<String, OsString>);

impl Settings {
    pub fn now() -> Self {
        let mut settings = BTreeMap::new();

        for (name, value) in env::vars_os() {
            let name = name.to_string_lossy();
            let is_ours = name.starts_with("ACTIX_MESH_") || name.starts_with("ACTIX_RDMA_");
            if is_ours && !value.to_string_lossy().trim().is_empty() {
                settings.insert(name.into_owned(), value);
            }
        }
        Self(settings)
    }

    /// The origin of a proc that was started with these. If they have no secret, it has the one
    /// that it shares with `first_holder`, which may be itself.
    pub fn into_origin(self, first_holder: ProcId) -> Origin {
        let secret_id = if self.0.contains_key("ACTIX_MESH_SECRET") {
            USER_SECRET_ID.to_owned()
        } else {
            first_holder.to_string()
        };
        Origin {
            secret_id,
            settings: self,
        }
    }
}

/// It is an extension of its proc, so a proc that has stopped has none.
#[derive(Clone)]
pub(crate) struct Origin {
    /// Names the proc's secret, and tells nothing of it, so it can go through torch's store.
    secret_id: String,
    settings: Settings,
}

impl Origin {
    /// For a proc that is about to be started.
    pub fn now(secret_id: String) -> Self {
        Self {
            secret_id,
            settings: Settings::now(),
        }
    }

    pub fn record(self, proc: &Proc) {
        proc.insert_extension(Arc::new(self));
    }

    /// The id of the proc's secret, if it is running and the settings have not changed since its
    /// start. Sharing it after a change would silently ignore that change.
    pub fn current_secret_id(proc: &Proc) -> Option<String> {
        let origin = proc.extension::<Self>()?;
        (origin.settings == Settings::now()).then(|| origin.secret_id.clone())
    }
}

/// A spawned child never returns from starting its proc, so there a plugin does the recording.
impl Plugin for Origin {
    async fn start(&self, proc: Proc) -> Result<(), BoxError> {
        self.clone().record(&proc);
        Ok(())
    }
}
