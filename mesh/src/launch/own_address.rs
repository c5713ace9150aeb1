//! Finds the address of rank 0's host, for ranks on that host, where its name resolves to loopback.
//!
//! Debian and Ubuntu map a host's own name to 127.0.1.1. Only ranks on other hosts know its real address, and a proc
//! needs its address before it starts. So rank 0 first opens the rendezvous with no proc behind it, and sees which
//! address a holder of the secret dials. The other ranks of its host wait until it has a proc, and take the same.

use std::{
    collections::HashSet,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use tokio::sync::{mpsc, oneshot};

use super::{
    Launcher, Rendezvous,
    rendezvous::{RETRY_PAUSE, is_provisional},
};
use crate::{
    Error, ProcId, Rejection,
    boot::Config,
    net::{Acceptor, Credentials, DialError, Listener, PeerStream, Purpose},
};

/// `None` if nobody told by the deadline. The roll call then says what went wrong.
pub(crate) async fn learn(
    launcher: &Launcher,
    meeting: Rendezvous,
    config: &Config,
) -> Result<Option<IpAddr>, Error> {
    let credentials = Credentials {
        id: ProcId::new(
            SocketAddr::new(meeting.address.ip(), 0),
            launcher.rank as u64,
        ),
        secret: config.secret.clone(),
        liveness: config.liveness,
        tls: config.tls,
    };
    let others = launcher.world_size - 1;
    let is_first = launcher.rank == 0;
    // Rank 0 gives up a little early, so that the ranks of its own host can still arrive.
    let margin = if is_first {
        config.start_timeout / 10
    } else {
        Duration::ZERO
    };
    let deadline = meeting.deadline - margin.min(20 * RETRY_PAUSE);

    let (mut report, learnt) = oneshot::channel();
    let run = async move {
        let ask = async {
            if is_first {
                from_callers(credentials, meeting, others).await
            } else {
                from_rank_zero(credentials, meeting).await
            }
        };
        tokio::select! {
            address = tokio::time::timeout_at(deadline.into(), ask) => Some((report, address.ok().flatten())),
            () = report.closed() => None,
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(Error::io("start a runtime"))?;
    let run_and_report = move || {
        let ended = runtime.block_on(run);
        // The rendezvous must be free again before the proc opens it.
        drop(runtime);
        ended.map(|(report, address)| report.send(address));
    };
    std::thread::Builder::new()
        .spawn(run_and_report)
        .map_err(Error::io("start a thread"))?;
    Ok(learnt.await.ok().flatten())
}

/// Tells who called, and at which of this host's addresses.
struct AddressObserver(Credentials, mpsc::UnboundedSender<(ProcId, IpAddr)>);

impl Acceptor for AddressObserver {
    fn credentials(&self) -> &Credentials {
        &self.0
    }

    fn admit(&self, _: ProcId, purpose: &Purpose) -> Result<(), Rejection> {
        match purpose {
            Purpose::Identify => Ok(()),
            _ => Err(Rejection::Replaced),
        }
    }

    fn take_over(self: Arc<Self>, caller: PeerStream, _: Purpose) {
        let dialled = caller.stream.socket().local_addr();
        if let Some(dialled) = dialled.ok().and_then(|address| address.as_socket()) {
            let _ = self.1.send((caller.id, dialled.ip().to_canonical()));
        }
    }
}

async fn from_callers(
    credentials: Credentials,
    meeting: Rendezvous,
    others: usize,
) -> Option<IpAddr> {
    let listener = Listener::bind(&meeting.address_to_bind().into()).ok()?;
    let (sender, mut callers) = mpsc::unbounded_channel();
    tokio::spawn(listener.serve(Arc::new(AddressObserver(credentials, sender))));

    let mut on_this_host = HashSet::new();
    while on_this_host.len() < others {
        let (caller, dialled) = callers.recv().await?;
        if !dialled.is_loopback() {
            return Some(dialled);
        }
        on_this_host.insert(caller);
    }
    Some(meeting.address.ip())
}

async fn from_rank_zero(credentials: Credentials, meeting: Rendezvous) -> Option<IpAddr> {
    loop {
        match credentials
            .dial(&meeting.address.into(), None, Purpose::Identify)
            .await
        {
            Ok(first) if !is_provisional(first.id) => return Some(first.id.address().ip()),
            Err(DialError::Rejected(_)) => return None,
            _ => tokio::time::sleep(RETRY_PAUSE).await,
        }
    }
}
