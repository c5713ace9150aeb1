//! What a proc's channels to all owners have in common, and the bound on their connections.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use actix_mesh::RemoteAddr;
use parking_lot::Mutex;

use super::{
    devices::Port,
    owner::Service,
    protocol::{Close, ConnectionId},
};
use crate::transport::{
    Context,
    nic::{Rails, RegistrationCache},
};

/// With more connections than this, idle ones are closed. Each takes a descriptor.
const MAX_CONNECTIONS: usize = 256;

/// A channel, as far as the bound on connections needs to know it.
pub trait IdleConnections: Send + Sync {
    /// When a run last began on it.
    fn last_used(&self) -> Instant;

    /// Closes the connections that no run is using.
    fn close_idle(&self);
}

/// A proc as a requester.
pub struct Requester {
    pub context: Context,
    pub rails: Arc<Rails<Port>>,
    pub cache: Arc<RegistrationCache<Port>>,
    /// How many [`ResponderClaim`]s there are.
    connections: AtomicUsize,
    channels: Mutex<Vec<Weak<dyn IdleConnections>>>,
}

impl Requester {
    pub fn new(
        context: Context,
        rails: Arc<Rails<Port>>,
        cache: Arc<RegistrationCache<Port>>,
    ) -> Self {
        Self {
            context,
            rails,
            cache,
            connections: AtomicUsize::new(0),
            channels: Mutex::default(),
        }
    }

    /// Lets a channel's idle connections make room for others.
    pub fn add_channel(&self, channel: Weak<impl IdleConnections + 'static>) {
        let mut channels = self.channels.lock();
        channels.retain(|channel| channel.strong_count() > 0);
        channels.push(channel);
    }

    /// Counts and names a new connection to `owner`.
    pub fn claim_responder(self: &Arc<Self>, owner: &RemoteAddr<Service>) -> ResponderClaim {
        if self.connections.fetch_add(1, Relaxed) >= MAX_CONNECTIONS {
            self.close_idle_connections();
        }

        ResponderClaim {
            id: ConnectionId {
                requester: self.context.proc.id(),
                number: fastrand::u64(..),
            },
            owner: owner.clone(),
            requester: self.clone(),
        }
    }

    /// Closes those of the channels longest unused, until the count is well under the bound.
    fn close_idle_connections(&self) {
        let mut channels: Vec<_> = {
            let all = self.channels.lock();
            all.iter().filter_map(Weak::upgrade).collect()
        };
        channels.sort_by_cached_key(|channel| channel.last_used());

        for channel in &channels {
            if self.connections.load(Relaxed) <= MAX_CONNECTIONS * 3 / 4 {
                break;
            }
            channel.close_idle();
        }
    }
}

/// A connection's claim on a responder. Dropping it tells the owner to destroy that.
///
/// It is made before the owner is asked, so an opening that is given up leaves nothing behind.
pub struct ResponderClaim {
    pub id: ConnectionId,
    owner: RemoteAddr<Service>,
    requester: Arc<Requester>,
}

impl Drop for ResponderClaim {
    fn drop(&mut self) {
        self.requester.connections.fetch_sub(1, Relaxed);

        let closing = self.owner.send(Close(self.id));
        self.requester.context.runtime.spawn(closing);
    }
}
