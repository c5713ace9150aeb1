//! Finds the address of rank 0's host, for ranks on that host, where its name resolves to loopback.
//!
//! Debian and Ubuntu map a host's own name to 127.0.1.1. Only ranks on other hosts know its real
//! address, and a proc needs its address before it starts. So rank 0 first opens the rendezvous
//! with no proc behind it, and sees which address a holder of the secret dials. The other ranks of
//! its host wait until it has a proc, and take the same.

use std::{
    collections::HashSet,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use actix_mesh_runtime::{Deadline, block_on, spawn_thread};
use tokio::{
    sync::{mpsc, oneshot},
    time::sleep,
};

use super::{
    environment::Launcher,
    rendezvous::{RETRY_PAUSE, Rendezvous, is_provisional},
};
use crate::{
    Error, ProcId, Rejection,
    boot::Config,
    net::{Acceptor, Credentials, DialError, Listener, PeerStream, Purpose, Terms},
};

/// The most by which rank 0 gives up early.
const LONGEST_MARGIN: Duration = Duration::from_secs(2);

/// `None` if nobody told by the deadline. The registry then says what went wrong.
pub(crate) async fn learn(
    launcher: &Launcher,
    rendezvous: Rendezvous,
    config: &Config,
) -> Result<Option<IpAddr>, Error> {
    let credentials = provisional_credentials(launcher, rendezvous, config);
    let is_rank_zero = launcher.rank == 0;
    let other_ranks = launcher.world_size - 1;

    // Rank 0 gives up a little early, so that the ranks of its own host can still arrive.
    let mut deadline = rendezvous.deadline;
    if is_rank_zero {
        let margin = (config.start_timeout / 10).min(LONGEST_MARGIN);
        deadline = Deadline::after(deadline.left().saturating_sub(margin));
    }

    let ask = async move {
        if is_rank_zero {
            from_callers(credentials, rendezvous, other_ranks).await
        } else {
            from_rank_zero(credentials, rendezvous).await
        }
    };

    // There is no I/O thread yet, and the caller may be on any executor.
    let (mut report, learnt) = oneshot::channel();
    let run_and_report = move || {
        let address = block_on(async {
            tokio::select! {
                address = deadline.run(ask) => address.flatten(),
                () = report.closed() => None,
            }
        });

        // That runtime has ended, so the rendezvous is free again before the proc opens it.
        let _ = report.send(address);
    };
    spawn_thread("mesh-address", run_and_report).map_err(Error::io("start a thread"))?;

    let learnt = learnt.await.unwrap_or(Ok(None));
    learnt.map_err(Error::io("start a runtime"))
}

/// Those of a rank that has no proc yet. Port 0 says so, and the rank tells it from the others.
fn provisional_credentials(
    launcher: &Launcher,
    rendezvous: Rendezvous,
    config: &Config,
) -> Credentials {
    let address = SocketAddr::new(rendezvous.address.ip(), 0);

    let id = ProcId::new(address, launcher.rank as u64);
    Credentials::new(id, config.secret.clone(), config.liveness, config.tls)
}

/// A rank that has dialled the rendezvous.
struct Call {
    from: ProcId,
    /// Which of this host's addresses it dialled.
    to: IpAddr,
}

/// Stands in for rank 0's proc at the rendezvous, and reports each call.
struct AddressObserver {
    credentials: Credentials,
    calls: mpsc::UnboundedSender<Call>,
}

impl Acceptor for AddressObserver {
    fn credentials(&self) -> &Credentials {
        &self.credentials
    }

    fn admit(
        &self,
        _: ProcId,
        _: Option<Terms>,
        purpose: &Purpose,
    ) -> Option<Result<Terms, Rejection>> {
        match purpose {
            Purpose::Identify => Some(Ok(Terms::default())),
            Purpose::Link | Purpose::Service(_) => Some(Err(Rejection::Replaced)),
        }
    }

    fn take_over(self: Arc<Self>, peer: PeerStream, _: Purpose) {
        if let Ok(dialled) = peer.stream.socket().local_addr()
            && let Some(dialled) = dialled.as_socket()
        {
            let to = dialled.ip().to_canonical();
            let _ = self.calls.send(Call { from: peer.id, to });
        }
    }
}

/// On rank 0: the address that the first rank from another host dials.
async fn from_callers(
    credentials: Credentials,
    rendezvous: Rendezvous,
    other_ranks: usize,
) -> Option<IpAddr> {
    let listener = Listener::bind(&rendezvous.address_to_bind().into()).ok()?;
    let (calls, mut incoming) = mpsc::unbounded_channel();
    let observer = AddressObserver { credentials, calls };
    tokio::spawn(listener.serve(Arc::new(observer)));

    let mut on_this_host = HashSet::new();
    while on_this_host.len() < other_ranks {
        let call = incoming.recv().await?;
        if !call.to.is_loopback() {
            return Some(call.to);
        }
        on_this_host.insert(call.from);
    }

    // All ranks are on this host, so loopback will do.
    Some(rendezvous.address.ip())
}

/// On the other ranks of its host: the address that rank 0 announces, once it has a proc.
async fn from_rank_zero(credentials: Credentials, rendezvous: Rendezvous) -> Option<IpAddr> {
    let address = rendezvous.address.into();

    loop {
        match credentials.dial(&address, None, Purpose::Identify).await {
            Ok(peer) if !is_provisional(peer.id) => return Some(peer.id.address().ip()),
            Err(DialError::Rejected(_) | DialError::Expelled(_)) => return None,
            Ok(_) | Err(DialError::Io(_)) => sleep(RETRY_PAUSE).await,
        }
    }
}
