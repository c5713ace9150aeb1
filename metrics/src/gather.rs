//! A scrape's walk over the mesh.
//!
//! A proc answers with its samples and with the procs that it has spawned or has links with, and
//! those are asked next. Each question is a stream of its own, and not a message. So a scrape makes
//! no link, queues behind no mail, and can't get a proc declared dead.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    io,
    sync::Arc,
    time::Duration,
};

use actix_mesh::{
    BoxError, Error, Proc, ProcId, Rejection,
    plugin::{Connection, ProcExt, Reach},
};
use actix_mesh_runtime::Deadline;
use futures_util::{StreamExt, stream::FuturesUnordered};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{Metrics, Samples, Snapshot, instruments::note_scraped};

const SERVICE: &str = "metrics-1";
/// Half of the time that Prometheus gives a scrape by default.
pub(crate) const DEFAULT_LIMIT: Duration = Duration::from_secs(5);
/// How long an answer waits for its reader.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);
/// Each takes a descriptor.
const QUESTIONS_AT_ONCE: usize = 64;
const MAX_ANSWER_BYTES: u32 = 16 << 20;

/// Which procs a scrape covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// Those of this process, and all that a chain of links leads to.
    Mesh,
    /// Only those of this process.
    Process,
}

/// On the wire, it is JSON after its length.
#[derive(Serialize, Deserialize)]
struct Answer {
    samples: Samples,
    peers: Vec<ProcId>,
}

impl Answer {
    fn of(metrics: &Metrics) -> Self {
        note_scraped();
        Self {
            samples: metrics.read(),
            peers: metrics.proc.neighbours(),
        }
    }
}

/// Has the proc of `metrics` answer other procs' scrapes until it stops.
pub(crate) fn answer_scrapes(metrics: &Arc<Metrics>) {
    let weak = Arc::downgrade(metrics);

    metrics.proc.serve_streams(SERVICE, move |_, connection| {
        if let Some(metrics) = weak.upgrade() {
            tokio::spawn(Deadline::after(ANSWER_LIMIT).run(answer(metrics, connection)));
        }
    });
}

async fn answer(metrics: Arc<Metrics>, connection: Connection) -> io::Result<()> {
    let json = serde_json::to_vec(&Answer::of(&metrics))?;

    let mut stream = connection.into_stream()?;
    stream.write_u32(json.len() as u32).await?;
    stream.write_all(&json).await?;
    stream.flush().await?;

    // A close before the reader's could reset the connection, and lose the answer's end.
    stream.read_u8().await.map(drop)
}

/// `None` if the peer keeps no metrics.
async fn ask(proc: &Proc, peer: ProcId) -> Result<Option<Answer>, BoxError> {
    let mut stream = match proc.open_stream(peer, SERVICE, Reach::Network).await {
        Err(Error::Rejected {
            reason: Rejection::NoService(_),
            ..
        }) => return Ok(None),
        opened => opened?.into_stream()?,
    };

    let len = stream.read_u32().await?;
    if len > MAX_ANSWER_BYTES {
        return Err(format!("its metrics take {len} bytes; give them fewer labels").into());
    }

    let mut json = vec![0; len as usize];
    stream.read_exact(&mut json).await?;
    Ok(Some(serde_json::from_slice(&json)?))
}

/// The state of one walk.
#[derive(Default)]
struct Walk {
    /// By their first ids.
    seen: HashSet<ProcId>,
    /// Each with the proc of this process that holds its secret.
    unasked: VecDeque<(Proc, ProcId)>,
    /// `None` until the proc has answered.
    found: BTreeMap<ProcId, Option<Samples>>,
}

impl Walk {
    fn add_peers(&mut self, via: &Proc, peers: Vec<ProcId>) {
        for peer in peers {
            if self.seen.insert(peer.first()) {
                self.found.insert(peer, None);
                self.unasked.push_back((via.clone(), peer));
            }
        }
    }

    async fn ask_all(&mut self) {
        let mut asking = FuturesUnordered::new();

        loop {
            while asking.len() < QUESTIONS_AT_ONCE
                && let Some((via, peer)) = self.unasked.pop_front()
            {
                asking.push(async move { (ask(&via, peer).await, via, peer) });
            }

            match asking.next().await {
                None => return,
                Some((Ok(Some(answer)), via, peer)) => {
                    self.found.insert(peer, Some(answer.samples));
                    self.add_peers(&via, answer.peers);
                }
                Some((Ok(None), _, peer)) => drop(self.found.remove(&peer)),
                Some((Err(error), _, peer)) => {
                    tracing::debug!(%peer, %error, "a proc didn't give its metrics");
                }
            }
        }
    }

    fn into_snapshot(self) -> Snapshot {
        // A link may outlast its proc, whose successor then has the same address.
        let mut by_address = BTreeMap::new();
        for (proc, samples) in self.found {
            let kept: &mut Option<_> = by_address.entry(proc.address()).or_default();
            *kept = kept.take().or(samples);
        }

        let mut snapshot = Snapshot::default();
        for (address, samples) in by_address {
            snapshot.add(address, samples);
        }
        snapshot
    }
}

/// The metrics of this process's procs, and of all that a chain of links leads to. It waits at most
/// 5 s for those. It needs a tokio runtime, as actix has.
pub async fn gather() -> Snapshot {
    gather_within(Scope::Mesh, DEFAULT_LIMIT).await
}

/// Like [`gather`], with a scope and a time limit. A proc that hasn't answered by then shows as 0
/// in `actix_mesh_proc_up`.
pub async fn gather_within(scope: Scope, limit: Duration) -> Snapshot {
    note_scraped();
    let own = Metrics::in_process();

    let mut walk = Walk::default();
    let own_ids = own.iter().map(|metrics| metrics.proc.id().first());
    walk.seen.extend(own_ids);

    for metrics in own {
        let Answer { samples, peers } = Answer::of(&metrics);
        walk.found.insert(metrics.proc.id(), Some(samples));
        if scope == Scope::Mesh {
            walk.add_peers(&metrics.proc, peers);
        }
    }

    Deadline::after(limit).run(walk.ask_all()).await;
    walk.into_snapshot()
}
