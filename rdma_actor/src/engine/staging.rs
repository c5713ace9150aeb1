//! The requester's side of staging, which turns ops on device memory into ops on host memory.
//!
//! It serves the ops that a transport can't do directly, and works over any transport. An op is
//! cut into pieces, and a bundle of pieces fills at most one stage. A few bundles are under way at
//! a time, so that the GPU's copies overlap the transport's. For each bundle:
//!
//! 1. Local device memory is replaced by a stage of this proc, and writes are copied into it.
//! 2. Remote device memory is replaced by a stage that its owner lends (see [`super::lender`]).
//! 3. The transport moves the bytes between the two hosts' memories.
//! 4. The owner's stage is returned, and reads are copied from the local stage to the device.

use std::{
    mem,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use actix_mesh::SendError;
use actix_mesh_runtime::yield_now;
use tokio_util::sync::CancellationToken;

use super::{
    lender::{Answers, Borrow, Return, StagedPiece, WantedPiece},
    peer::{Peer, unanswered},
    stage::{STAGE_SIZE, STAGING_SLOTS, Stage, StagePool},
};
use crate::{
    Region,
    memory::{DeviceCopy, copy_each},
    settings::Settings,
    transport::{Channel, INLINE_LIMIT, Job, Op, Ops, Outcome, Piece, TransportError},
};

/// Stages ops on one owner's memory, over one channel.
#[derive(Clone)]
pub(super) struct Staging {
    pub stages: StagePool,
    pub peer: Arc<Peer>,
    pub channel: Arc<dyn Channel>,
}

/// One piece on its way.
struct Move {
    /// The piece as an op of its own. An end that is on a device is replaced by its place in a
    /// stage.
    op: Op,
    /// The local end, if it has been replaced.
    on_device: Option<Region>,
    /// If the remote end has been replaced: this piece's index among those borrowed.
    borrowed_as: Option<usize>,
    /// How it has gone so far. Later steps skip a piece that has failed.
    outcome: Outcome,
}

impl Move {
    fn new(op: &Op, piece: &Piece) -> Self {
        let range = piece.offset..piece.offset + piece.len;
        let within = "a piece is within its op";

        Self {
            op: Op {
                remote: op.remote.slice(range.clone()).expect(within),
                local: op.local.slice(range).expect(within),
                ..*op
            },
            on_device: None,
            borrowed_as: None,
            outcome: Ok(0),
        }
    }

    /// Redirects it to the place that the owner has lent.
    fn use_loan(&mut self, index: usize, lent: StagedPiece) {
        if lent.staged.len != self.op.remote.len {
            self.outcome = Err(TransportError::broken("the owner staged the wrong length"));
            return;
        }

        self.op.remote = lent.staged;
        // The owner has checked the version, and the stage has none.
        self.op.demand = None;
        self.borrowed_as = Some(index);
        self.outcome = Ok(lent.version);
    }
}

/// The moves that have not failed.
fn live(moves: &mut [Move]) -> impl Iterator<Item = &mut Move> {
    moves.iter_mut().filter(|one| one.outcome.is_ok())
}

/// Makes the copy that `copy_of` gives for each live move, and fails those whose copy goes wrong.
fn copy_locally(moves: &mut [Move], copy_of: impl Fn(&Move) -> Option<DeviceCopy>) {
    let mut copies = Vec::new();
    let mut copied_moves = Vec::new();
    for one in live(moves) {
        if let Some(copy) = copy_of(one) {
            copies.push(copy);
            copied_moves.push(one);
        }
    }

    for (one, copied) in copied_moves.into_iter().zip(copy_each(&copies)) {
        if let Err(error) = copied {
            one.outcome = Err(TransportError::failed(error));
        }
    }
}

fn write_into_stage(one: &Move) -> Option<DeviceCopy> {
    if !one.op.write {
        return None;
    }
    Some(DeviceCopy {
        from: one.on_device.clone()?,
        to: one.op.local.clone(),
    })
}

fn read_out_of_stage(one: &Move) -> Option<DeviceCopy> {
    if one.op.write {
        return None;
    }
    Some(DeviceCopy {
        to: one.on_device.clone()?,
        from: one.op.local.clone(),
    })
}

impl Staging {
    /// Keeps the contract of [`Channel::run`].
    pub async fn run(self, ops: Ops, stop: CancellationToken, settings: &Settings) -> Vec<Outcome> {
        let mut settings = settings.clone();
        settings.chunk_size = settings.chunk_size.min(STAGE_SIZE);

        let job = Job::new(ops, stop, &settings, STAGING_SLOTS, INLINE_LIMIT);
        job.run(|job| self.clone().work(job)).await
    }

    /// One of the job's workers. It moves a bundle at a time, in a staging slot.
    async fn work(self, job: Arc<Job>) {
        let mut bundle = Vec::new();

        while job.next_bundle(&mut bundle) {
            let free_slot = self.peer.staging_slots.take();
            let Some((permit, reused)) = job.stop.run_until_cancelled(free_slot).await else {
                return;
            };
            let slot = reused.unwrap_or_else(|| self.peer.staging_slots_made.fetch_add(1, Relaxed));

            let mut moves: Vec<_> = bundle
                .iter()
                .map(|piece| Move::new(&job.ops[piece.index], piece))
                .collect();
            if let Err(error) = self.move_bundle(&job, slot, &mut moves).await {
                for one in live(&mut moves) {
                    one.outcome = Err(error.clone());
                }
            }

            for (piece, one) in bundle.iter().zip(moves) {
                job.record(piece, one.outcome);
            }
            permit.give_back(slot);

            if job.has_more() {
                yield_now().await;
            }
        }
    }

    async fn move_bundle(
        &self,
        job: &Job,
        slot: usize,
        moves: &mut [Move],
    ) -> Result<(), TransportError> {
        let _local_stage = self.stage_local_ends(moves)?;
        copy_locally(moves, write_into_stage);

        let needs_loan = live(moves).any(|one| one.op.remote.on_device);
        if needs_loan && let Err(error) = self.borrow(job, slot, moves).await {
            self.return_unused(slot);
            return Err(error);
        }

        self.transfer(job, moves).await;

        if needs_loan && let Err(error) = self.give_back(job, slot, moves).await {
            // A request that was dropped may never be handled.
            self.return_unused(slot);
            return Err(error);
        }

        copy_locally(moves, read_out_of_stage);
        Ok(())
    }

    /// Replaces each local end that is on a device by a place in one stage.
    fn stage_local_ends(&self, moves: &mut [Move]) -> Result<Option<Stage>, TransportError> {
        if !moves.iter().any(|one| one.op.local.is_on_device()) {
            return Ok(None);
        }

        let mut stage = self.stages.take().map_err(TransportError::failed)?;
        for one in moves.iter_mut().filter(|one| one.op.local.is_on_device()) {
            let place = stage
                .place_for(&one.op.local)
                .expect("a bundle fits in a stage");
            one.on_device = Some(mem::replace(&mut one.op.local, place));
        }
        Ok(Some(stage))
    }

    /// Replaces each remote end that is on a device by a place in a stage of the owner's.
    async fn borrow(
        &self,
        job: &Job,
        slot: usize,
        moves: &mut [Move],
    ) -> Result<(), TransportError> {
        let moves: Vec<_> = live(moves).filter(|one| one.op.remote.on_device).collect();
        let pieces = moves.iter().map(|one| WantedPiece {
            remote: one.op.remote.clone(),
            write: one.op.write,
            demand: one.op.demand,
        });

        let request = self.peer.service.send(Borrow {
            peer: self.peer.this_proc(),
            slot,
            pieces: pieces.collect(),
        });
        let answers = reply(job, request).await?.map_err(TransportError::failed)?;
        check_count(&answers, moves.len())?;

        for (index, (one, answer)) in moves.into_iter().zip(answers).enumerate() {
            match answer {
                Ok(lent) => one.use_loan(index, lent),
                Err(error) => one.outcome = Err(TransportError::failed(error)),
            }
        }
        Ok(())
    }

    /// Has the transport move the pieces, which by now are in host memory at both ends.
    async fn transfer(&self, job: &Job, moves: &mut [Move]) {
        let ops: Vec<_> = live(moves).map(|one| one.op.clone()).collect();
        if ops.is_empty() {
            return;
        }

        let channel = self.channel.clone();
        let outcomes = channel.run(Arc::new(ops), job.stop.clone()).await;

        for (one, outcome) in live(moves).zip(outcomes) {
            // A lent stage's version means nothing: the owner has told that of the device memory.
            if one.borrowed_as.is_none() || outcome.is_err() {
                one.outcome = outcome;
            }
        }
    }

    /// Ends the loan, and has the owner copy what was written to its device.
    async fn give_back(
        &self,
        job: &Job,
        slot: usize,
        moves: &mut [Move],
    ) -> Result<(), TransportError> {
        if job.stop.is_cancelled() {
            return Err(TransportError::Stopped);
        }

        let writes: Vec<_> = live(moves)
            .filter(|one| one.op.write && one.borrowed_as.is_some())
            .collect();
        let request = self.peer.service.send(Return {
            peer: self.peer.this_proc(),
            slot,
            written: writes.iter().filter_map(|one| one.borrowed_as).collect(),
        });

        let answered = async {
            let answers = reply(job, request).await?;
            check_count(&answers, writes.len())?;
            Ok(answers)
        };
        let answers = match answered.await {
            Ok(answers) => answers,
            Err(error) => {
                if !writes.is_empty() {
                    self.peer.fence_request();
                }
                return Err(error);
            }
        };

        for (one, answer) in writes.into_iter().zip(answers) {
            if let Err(error) = answer {
                one.outcome = Err(TransportError::failed(error));
            }
        }
        Ok(())
    }

    /// If this message is lost too, the slot's next loan ends this one.
    fn return_unused(&self, slot: usize) {
        let _ = self.peer.service.try_send(Return {
            peer: self.peer.this_proc(),
            slot,
            written: Vec::new(),
        });
    }
}

/// The owner's reply, unless the job stops first.
async fn reply<R>(
    job: &Job,
    request: impl Future<Output = Result<R, SendError>>,
) -> Result<R, TransportError> {
    match job.stop.run_until_cancelled(request).await {
        Some(Ok(reply)) => Ok(reply),
        Some(Err(error)) => Err(TransportError::failed(unanswered(&error))),
        None => Err(TransportError::Stopped),
    }
}

fn check_count<T>(answers: &Answers<T>, pieces: usize) -> Result<(), TransportError> {
    if answers.len() != pieces {
        return Err(TransportError::broken("the owner answered other pieces"));
    }
    Ok(())
}
