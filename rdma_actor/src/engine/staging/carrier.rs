//! The side that makes the op: moves one bundle at a time through stages.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use actix_mesh::SendError;

use super::{
    LANES,
    lender::{Ask, Borrow, Return},
    stages::Stage,
};
use crate::{
    ErrorKind, Region,
    engine::{
        Engine,
        peer::{Peer, unanswered},
    },
    memory::cuda,
    transport::{Channel, Fence, Job, Op, Outcome, Piece, Pool, Trouble},
};

/// Bounds the stages that ops on one owner hold, here and there. A stalled owner holds up no other's.
pub(in crate::engine) struct Lanes {
    numbers: Pool<usize>,
    made: AtomicUsize,
    /// For each transport.
    pub(super) fallback_logged: [AtomicBool; 4],
}

impl Default for Lanes {
    fn default() -> Self {
        Self {
            numbers: Pool::new(LANES),
            made: AtomicUsize::new(0),
            fallback_logged: Default::default(),
        }
    }
}

/// One piece on its way.
struct Leg {
    /// The piece as an op of its own. Each end that is on a device is replaced by its place in a stage.
    op: Op,
    /// The local end, if it has been replaced.
    device: Option<Region>,
    /// If the remote end has been replaced: its index among the asks.
    ask: Option<usize>,
    /// So far.
    outcome: Outcome,
}

impl Leg {
    fn new(op: &Op, piece: &Piece) -> Self {
        let range = piece.offset..piece.offset + piece.len;
        let ends = op
            .remote
            .slice(range.clone())
            .and_then(|remote| Ok((remote, op.local.slice(range)?)));
        let (remote, local) = ends.expect("a piece is within its op");
        Self {
            op: Op {
                remote,
                local,
                ..*op
            },
            device: None,
            ask: None,
            outcome: Ok(0),
        }
    }
}

fn going(legs: &mut [Leg]) -> impl Iterator<Item = &mut Leg> {
    legs.iter_mut().filter(|leg| leg.outcome.is_ok())
}

/// Copies the writes from local device memory to their places, or the reads back from theirs.
fn copy_local(legs: &mut [Leg], writes: bool) {
    let pair = |leg: &Leg| {
        let (device, place) = (
            leg.device.clone().filter(|_| leg.op.write == writes)?,
            leg.op.local.clone(),
        );
        Some(if writes {
            (place, device)
        } else {
            (device, place)
        })
    };
    let (pairs, legs): (Vec<_>, Vec<_>) = going(legs)
        .filter_map(|leg| Some((pair(leg)?, leg)))
        .unzip();
    for (leg, copied) in legs.into_iter().zip(cuda::copy_each(&pairs)) {
        if let Err(error) = copied {
            leg.outcome = Err(error.into());
        }
    }
}

#[derive(Clone)]
pub(super) struct Carrier {
    pub engine: Arc<Engine>,
    pub peer: Arc<Peer>,
    pub channel: Arc<dyn Channel>,
}

impl Carrier {
    pub async fn work(self, job: Arc<Job>) {
        let (lanes, mut bundle) = (&self.peer.lanes, Vec::new());
        while job.next_bundle(&mut bundle) {
            let Some((turn, lane)) = job.stop.run_until_cancelled(lanes.numbers.take()).await
            else {
                return;
            };
            let lane = lane.unwrap_or_else(|| lanes.made.fetch_add(1, Relaxed));
            let mut legs: Vec<_> = bundle
                .iter()
                .map(|piece| Leg::new(&job.ops[piece.index], piece))
                .collect();
            if let Err(trouble) = self.carry(&job, lane, &mut legs).await {
                going(&mut legs).for_each(|leg| leg.outcome = Err(trouble.clone()));
            }
            bundle
                .iter()
                .zip(legs)
                .for_each(|(piece, leg)| job.record(piece, leg.outcome));
            turn.give_back(lane);
            if job.has_more() {
                actix_mesh_runtime::yield_now().await;
            }
        }
    }

    async fn carry(&self, job: &Job, lane: usize, legs: &mut [Leg]) -> Result<(), Trouble> {
        let _stage = self.stage_local(legs)?;
        copy_local(legs, true);
        let borrows = going(legs).any(|leg| leg.op.remote.on_device);
        if borrows && let Err(trouble) = self.borrow(job, lane, legs).await {
            self.return_unused(lane);
            return Err(trouble);
        }
        let ops = Arc::new(going(legs).map(|leg| leg.op.clone()).collect::<Vec<_>>());
        let outcomes = if ops.is_empty() {
            Vec::new()
        } else {
            self.channel.clone().run(ops, job.stop.clone()).await
        };
        for (leg, outcome) in going(legs).zip(outcomes) {
            // A stage's version means nothing: the owner has told that of the device memory.
            if leg.ask.is_none() || outcome.is_err() {
                leg.outcome = outcome;
            }
        }
        if borrows {
            self.give_back(job, lane, legs).await?;
        }
        copy_local(legs, false);
        Ok(())
    }

    fn stage_local(&self, legs: &mut [Leg]) -> Result<Option<Stage>, Trouble> {
        if !legs.iter().any(|leg| leg.op.local.is_on_device()) {
            return Ok(None);
        }
        let mut stage = self
            .engine
            .stages
            .take(&self.engine.context.table.heap)
            .map_err(Trouble::failed)?;
        for leg in legs.iter_mut().filter(|leg| leg.op.local.is_on_device()) {
            let place = stage
                .place_for(&leg.op.local)
                .expect("a bundle fits in a stage");
            leg.device = Some(std::mem::replace(&mut leg.op.local, place));
        }
        Ok(Some(stage))
    }

    async fn borrow(&self, job: &Job, lane: usize, legs: &mut [Leg]) -> Result<(), Trouble> {
        let legs: Vec<_> = going(legs).filter(|leg| leg.op.remote.on_device).collect();
        let ask = |Op {
                       remote,
                       write,
                       demand,
                       ..
                   }: &Op| Ask {
            remote: remote.clone(),
            write: *write,
            demand: *demand,
        };
        let asks = legs.iter().map(|leg| ask(&leg.op)).collect();
        let request = self.peer.service.send(Borrow {
            peer: self.engine.context.proc.id(),
            lane,
            asks,
        });
        let places = answer(job, request, legs.len(), |places| {
            places.map_err(Trouble::failed)
        })
        .await?;
        for (index, (leg, place)) in legs.into_iter().zip(places).enumerate() {
            leg.outcome = place.map_err(Trouble::failed).and_then(|place| {
                if place.staged.len != leg.op.remote.len {
                    return Err(Trouble::broken("the owner staged the wrong length"));
                }
                (leg.op.remote, leg.op.demand, leg.ask) = (place.staged, None, Some(index));
                Ok(place.version)
            });
        }
        Ok(())
    }

    async fn give_back(&self, job: &Job, lane: usize, legs: &mut [Leg]) -> Result<(), Trouble> {
        if job.stop.is_cancelled() {
            self.return_unused(lane);
            return Err(Trouble::Stopped);
        }
        let (written, legs): (Vec<_>, Vec<_>) = going(legs)
            .filter(|leg| leg.op.write)
            .filter_map(|leg| Some((leg.ask?, leg)))
            .unzip();
        let request = self.peer.service.send(Return {
            peer: self.engine.context.proc.id(),
            lane,
            written,
        });
        let results = answer(job, request, legs.len(), Ok)
            .await
            .inspect_err(|_| {
                if !legs.is_empty() {
                    self.peer.fences.leave(Fence::Request(fastrand::u64(..)));
                }
                // A dropped request may never be handled.
                self.return_unused(lane);
            })?;
        for (leg, result) in legs.into_iter().zip(results) {
            if let Err(kind) = result {
                leg.outcome = Err(Trouble::failed(kind));
            }
        }
        Ok(())
    }

    /// If this is lost too, the lane's next loan ends this one.
    fn return_unused(&self, lane: usize) {
        let _ = self.peer.service.try_send(Return {
            peer: self.engine.context.proc.id(),
            lane,
            written: Vec::new(),
        });
    }
}

/// The owner's list of `count` answers, unless the job stops first.
async fn answer<R, T>(
    job: &Job,
    request: impl Future<Output = Result<R, SendError>>,
    count: usize,
    list: impl FnOnce(R) -> Result<Vec<Result<T, ErrorKind>>, Trouble>,
) -> Result<Vec<Result<T, ErrorKind>>, Trouble> {
    let reply = job
        .stop
        .run_until_cancelled(request)
        .await
        .ok_or(Trouble::Stopped)?;
    let answers = list(reply.map_err(|error| Trouble::failed(unanswered(&error)))?)?;
    if answers.len() == count {
        Ok(answers)
    } else {
        Err(Trouble::broken("the owner answered other pieces"))
    }
}
