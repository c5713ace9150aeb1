//! The owner's side: lends stages that stand for pieces of its device memory.

use std::sync::Arc;

use actix::Message;
use actix_mesh::ProcId;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{LANES, stages::Stage};
use crate::{
    ErrorKind, Handle, Region,
    engine::Engine,
    memory::cuda,
    table::{Access, Entry, Refusal},
};

/// A piece of an exposure of device memory.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::engine) struct Ask {
    pub remote: Handle,
    pub write: bool,
    pub demand: Option<u64>,
}

/// Asks for a stage with a place for each piece, filled for those that are read. It ends the lane's last loan, so a
/// peer holds at most one stage a lane, whatever becomes of its ops.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Vec<Result<Place, ErrorKind>>, ErrorKind>")]
pub(in crate::engine) struct Borrow {
    pub peer: ProcId,
    pub lane: usize,
    pub asks: Vec<Ask>,
}

/// Where a piece is staged, and the version that it has.
#[derive(Serialize, Deserialize)]
pub(in crate::engine) struct Place {
    pub staged: Handle,
    pub version: u64,
}

/// Ends a lane's loan, after copying the writes at these indexes of its asks to the device. Each gets an answer.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Vec<Result<(), ErrorKind>>")]
pub(in crate::engine) struct Return {
    pub peer: ProcId,
    pub lane: usize,
    pub written: Vec<usize>,
}

struct Loan {
    exposure: Arc<Entry>,
    /// For each ask that is an accepted write: its piece and its place.
    writes: Vec<Option<(Handle, Region)>>,
    _stage: Stage,
}

#[derive(Default)]
pub(in crate::engine) struct Loans(Mutex<FxHashMap<ProcId, [Option<Loan>; LANES]>>);

/// Fails the results that were good so far, and whose copies then failed.
fn copy_for<T>(results: &mut [Result<T, ErrorKind>], copies: Vec<(usize, (Region, Region))>) {
    let (indexes, pairs): (Vec<_>, Vec<_>) = copies.into_iter().unzip();
    for (index, copied) in indexes.into_iter().zip(cuda::copy_each(&pairs)) {
        if let Err(error) = copied {
            results[index] = Err(ErrorKind::Cuda(error));
        }
    }
}

impl Engine {
    /// Puts `loan` in a peer's lane, and revokes and returns the one that was there.
    fn swap_loan(self: &Arc<Self>, peer: ProcId, lane: usize, loan: Option<Loan>) -> Option<Loan> {
        let mut loans = self.loans.0.lock();
        let lanes = loans.entry(peer).or_insert_with(|| {
            let engine = self.clone();
            self.context.runtime.spawn(async move {
                engine.context.proc.ended(peer).await;
                let lanes = engine.loans.0.lock().remove(&peer);
                lanes
                    .into_iter()
                    .flatten()
                    .flatten()
                    .for_each(|loan| engine.retire(&loan.exposure));
            });
            Default::default()
        });
        let ended = std::mem::replace(&mut lanes[lane % LANES], loan);
        drop(loans);
        ended.inspect(|loan| self.retire(&loan.exposure))
    }

    pub(in crate::engine) fn lend(self: &Arc<Self>, borrow: Borrow) -> <Borrow as Message>::Result {
        let (Borrow { peer, lane, asks }, table) = (borrow, &self.context.table);
        self.swap_loan(peer, lane, None);
        let mut stage = self.stages.take(&table.heap)?;
        let entries: Vec<_> = asks
            .iter()
            .map(|ask| table.find(ask.remote.slot, ask.remote.key))
            .collect();
        let (mut pins, mut copies, mut writes) = (Vec::new(), Vec::new(), vec![None; asks.len()]);
        let accept = |(index, (ask, entry)): (usize, (&Ask, _))| {
            let entry: &Arc<Entry> = Result::as_ref(entry).map_err(|refusal: &Refusal| *refusal)?;
            let pinned = entry.pin_anywhere(ask.write, ask.remote.offset, ask.remote.len)?;
            if ask
                .demand
                .is_some_and(|demanded| demanded != pinned.version)
            {
                return Err(ErrorKind::Stale);
            }
            let (offset, version) = (stage.used().len(), pinned.version);
            let place = stage.place_for(&pinned.region).ok_or(Refusal::OutOfRange)?;
            match ask.write {
                true => writes[index] = Some((ask.remote.clone(), place)),
                false => copies.push((index, (place, pinned.region.clone()))),
            }
            pins.push(pinned);
            Ok((offset, ask.remote.len, version))
        };
        let mut accepted: Vec<_> = asks.iter().zip(&entries).enumerate().map(accept).collect();
        copy_for(&mut accepted, copies);
        drop(pins);

        let writable = writes.iter().any(Option::is_some);
        let exposure = table
            .insert(stage.used(), Access::unversioned(writable))
            .map_err(|error| error.kind().clone())?;
        let whole = exposure.handle(self.context.proc.id());
        self.swap_loan(
            peer,
            lane,
            Some(Loan {
                exposure,
                writes,
                _stage: stage,
            }),
        );
        let place = |(offset, len, version)| Place {
            staged: Handle {
                offset,
                len,
                ..whole
            },
            version,
        };
        Ok(accepted
            .into_iter()
            .map(|result| result.map(place))
            .collect())
    }

    /// The writes have landed when this returns, so the answer to any later message fences them.
    pub(in crate::engine) fn take_back(
        self: &Arc<Self>,
        returned: Return,
    ) -> <Return as Message>::Result {
        let loan = self.swap_loan(returned.peer, returned.lane, None);
        let find = |&index: &usize| {
            let write = loan
                .as_ref()
                .and_then(|loan| loan.writes.get(index)?.as_ref());
            let (remote, place) = write.ok_or(Refusal::Revoked)?;
            Ok((
                self.context.table.find(remote.slot, remote.key)?,
                remote,
                place,
            ))
        };
        let found: Vec<Result<_, Refusal>> = returned.written.iter().map(find).collect();
        let (mut pins, mut copies, mut results) = (Vec::new(), Vec::new(), Vec::new());
        for (index, found) in found.iter().enumerate() {
            let pinned =
                found
                    .as_ref()
                    .map_err(|refusal| *refusal)
                    .and_then(|(entry, remote, place)| {
                        let pinned = entry.pin_anywhere(true, remote.offset, remote.len)?;
                        copies.push((index, (pinned.region.clone(), Region::clone(place))));
                        Ok(pinned)
                    });
            results.push(
                pinned
                    .map(|pinned| pins.push(pinned))
                    .map_err(ErrorKind::from),
            );
        }
        copy_for(&mut results, copies);
        results
    }
}
