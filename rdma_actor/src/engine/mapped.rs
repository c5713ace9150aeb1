//! Exposures that this process can read where they are.

use std::{fmt, ops::Range, sync::Arc};

use super::{peer::Peer, state::Engine};
use crate::{
    Error, Handle, Transport,
    memory::{Lend, RowSource, Span},
    table::Refusal,
    transport::Channel,
};

/// An exposure in host memory that is mapped in this process, from
/// [`RdmaClient::mapped`](crate::RdmaClient::mapped).
///
/// It is a source for [`Region::copy_rows_from`](crate::Region::copy_rows_from) and its converting
/// form, which then gather and convert in one pass, on the calling thread. Like a read, such a copy
/// fails if the exposure is revoked or updated meanwhile, and may have written anything by then.
#[derive(Clone)]
pub struct Mapped {
    engine: Arc<Engine>,
    owner: Arc<Peer>,
    channel: Arc<dyn Channel>,
    transport: Transport,
    handle: Handle,
}

impl Engine {
    pub fn mapped(self: &Arc<Self>, handle: &Handle) -> Option<Mapped> {
        self.check_not_forked().ok()?;
        let peer = self.known_peer(handle.owner)?;
        let preferred = peer.preferred(&self.base)?;
        preferred.channel.look_now(handle, &mut |_| ())?.ok()?;

        Some(Mapped {
            engine: self.clone(),
            owner: peer.clone(),
            channel: preferred.channel.clone(),
            transport: preferred.transport,
            handle: handle.clone(),
        })
    }
}

impl Mapped {
    /// The transport that has mapped it, whose counters its copies add to.
    pub fn transport(&self) -> Transport {
        self.transport
    }
}

impl RowSource for Mapped {}

impl Lend for Mapped {
    fn lend(
        &self,
        range: Range<usize>,
        bytes_read: usize,
        read: &mut dyn FnMut(Span<'_>),
    ) -> Result<(), Error> {
        self.engine.check_not_forked()?;
        let part = self.handle.slice(range)?;

        let looked = self.owner.check_no_verdict().and_then(|()| {
            // What has been mapped stays so, for as long as it is exposed.
            let looked = self.channel.look_now(&part, read);
            Ok(looked.unwrap_or(Err(Refusal::Revoked))?)
        });
        let counters = &self.engine.counters;
        match looked {
            Ok(()) => {
                counters.count_success(self.transport, false, bytes_read);
                Ok(())
            }
            Err(kind) => {
                counters.count_failure(Some(self.transport), false);
                let owner = self.handle.owner;
                Err(Error::about(kind, owner, Some(self.transport)))
            }
        }
    }
}

impl fmt::Debug for Mapped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mapped({} bytes by {})", self.handle.len, self.transport)
    }
}
