//! What a proc was started with, which decides whether something that comes later may share it.

use std::{collections::BTreeMap, env, ffi::OsString, sync::Arc};

use actix_mesh::{BoxError, Plugin, Proc, plugin::ProcExt};

// `actix_mesh/torch/_secrets.py` has these too.
/// The id of the secret in `ACTIX_MESH_SECRET`.
const GIVEN_SECRET_ID: &str = "given";
/// The id of the one that the user's programs on this host share.
const HOST_SECRET_ID: &str = "host";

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

    pub fn names_store(&self) -> bool {
        self.0.contains_key("ACTIX_MESH_STORE")
    }

    /// The origin of a proc that was started with these.
    pub fn into_origin(self) -> Origin {
        let is_given = self.0.contains_key("ACTIX_MESH_SECRET");
        let secret_id = if is_given {
            GIVEN_SECRET_ID
        } else {
            HOST_SECRET_ID
        }
        .to_owned();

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
