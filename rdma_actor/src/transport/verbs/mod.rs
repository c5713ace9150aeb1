//! One-sided READ and WRITE through libibverbs.
//!
//! Set-up messages go to an actor of this transport's own (`owner`), so that it needs nothing from the manager above it.
//! A run (`run`) lays its ops out on paths (`plan`, `routes`) and carries them (`carry`) over queue pairs (`lane`).

mod cache;
mod carry;
mod keyring;
mod lane;
mod layouts;
mod limits;
mod owner;
mod pair;
mod peer;
mod plan;
mod ports;
mod protocol;
mod rails;
mod registration;
mod routes;
mod run;
mod strand;
mod sys;
mod topology;
mod turns;
mod window;

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use actix_mesh::{ProcId, SettingError};
use futures_util::future::BoxFuture;

pub use self::ports::{DevicePort, Gid, GidKind};
use self::{
    cache::Cache,
    owner::{Owner, Service},
    peer::{Peer, Shared},
    protocol::{Connection, SERVICE},
    rails::{Rails, Survey},
};
use super::{Backend, Capabilities, Channel, Context, Fences, StartError, Started, TransportError};
use crate::table::Entry;

/// Every port of this host's InfiniBand and RoCE devices, up or down. Without libibverbs there are none.
///
/// ```
/// for port in actix_rdma::devices() {
///     println!("{port}: active {}, GID {:?}", port.active, port.default_gid());
/// }
/// ```
pub fn devices() -> Vec<DevicePort> {
    Survey::take().ports
}

/// Whether libibverbs loads and finds an active port, so that a proc with default settings has the `verbs` transport.
pub fn ibverbs_supported() -> bool {
    devices().iter().any(|port| port.usable_gid(None).is_some())
}

struct Verbs {
    owner: Arc<Owner>,
    shared: Arc<Shared>,
    registrations: Arc<AtomicUsize>,
}

pub(super) async fn start(context: &Context) -> Started {
    let (names, gid_index) = (context.settings.devices.clone(), context.settings.gid_index);
    // Opening a host's devices can take a second, which is too long for the proc's I/O thread.
    let opened = context
        .runtime
        .spawn_blocking(move || Rails::open(&names, gid_index))
        .await;
    let opened = opened.unwrap_or_else(|error| Ok(Err(error.to_string())));
    let rails = match opened
        .map_err(|bad| StartError::Setting(SettingError::new(bad.name, bad.value, bad.expected)))?
    {
        Ok(rails) => Arc::new(rails),
        Err(absence) => return Err(StartError::Absent(absence)),
    };
    for device in rails.devices() {
        context.runtime.spawn(rails.clone().watch(device.clone()));
    }
    let registrations = Arc::<AtomicUsize>::default();
    let cache = Arc::new(Cache::new(rails.clone(), registrations.clone()));
    let owner = Arc::new(Owner::new(
        context.clone(),
        rails.clone(),
        cache.clone(),
        registrations.clone(),
    ));
    let service = Service(owner.clone());
    if let Err(error) = context
        .proc
        .start_actor(SERVICE, || async { Ok(service) })
        .await
    {
        return Err(StartError::Absent(error.to_string()));
    }
    let shared = Arc::new(Shared::new(context.clone(), rails, cache));
    Ok(Arc::new(Verbs {
        owner,
        shared,
        registrations,
    }))
}

impl Backend for Verbs {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            should_reach_every_peer: true,
            ..Capabilities::default()
        }
    }

    fn connect(
        &self,
        owner: ProcId,
        fences: Arc<Fences>,
    ) -> BoxFuture<'_, Result<Arc<dyn Channel>, TransportError>> {
        Box::pin(async move { Ok(Peer::connect(&self.shared, owner, fences).await? as _) })
    }

    fn fence(&self, requester: ProcId, number: u64) -> BoxFuture<'_, ()> {
        Box::pin(async move { self.owner.close(Connection { requester, number }) })
    }

    fn holds(&self, entry: &Entry) -> bool {
        self.owner.holds(entry)
    }

    fn release<'a>(&'a self, entry: &'a Entry) -> BoxFuture<'a, ()> {
        Box::pin(self.owner.clone().release(entry))
    }

    fn registrations(&self) -> usize {
        self.registrations.load(Relaxed)
    }
}
