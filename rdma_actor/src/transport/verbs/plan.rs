//! Turns jobs into work requests on paths, and finds out which keys that still needs.

use std::{sync::Arc, time::Instant};

use rustc_hash::FxHashSet;

use super::{
    cache::LocalKeys,
    peer::{Known, Peer, Remote},
    protocol::Target,
    registration::{Keys, Registration},
    routes::{Path, Routes},
    strand::Strand,
    sys::WorkRequest,
    topology::RailSet,
    window::Span,
};
use crate::{
    Region,
    table::Refusal,
    transport::{Outcome, TransportError},
};

/// Less than this is not worth a rail of its own.
const SMALLEST_STRIPE: usize = 256 << 10;
/// The largest request. Several are always in flight, and a failure loses little that was done.
const REQUEST: usize = 1 << 20;

/// A read or write, of an exposure or of the control table.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub target: Target,
    pub remote_offset: usize,
    pub local: &'a Region,
    pub local_offset: usize,
    pub write: bool,
}

/// Work on its way to the NICs. It is kept between runs, so that a warm one allocates nothing.
#[derive(Default)]
pub struct Plan {
    /// Spans that are on no strand yet.
    pub todo: Vec<Span>,
    pub strands: Vec<Strand>,
    /// Local registrations that the strands use.
    pub held: Vec<Arc<Registration>>,
    /// What to ask of the owner, and which jobs' memory to register on which rail, before `todo` can be laid out.
    pub remote_wants: Vec<(Target, Option<u8>)>,
    pub local_wants: Vec<(usize, u8)>,
    pub revoked: FxHashSet<Target>,
    /// The owner's rails that have refused this run a queue pair.
    pub full_rails: RailSet,
    /// Set when a span avoids a rail that refused its memory, which it does only for a while.
    pub has_detour: bool,
}

impl Plan {
    /// Moves to the strands each span that has its keys, and fails the jobs that can't be carried.
    /// While keys are wanted already, it does nothing.
    pub fn lay_out<'a>(
        &mut self,
        peer: &Peer,
        jobs: &impl Fn(usize) -> Job<'a>,
        outcomes: &mut [Outcome],
        began: Instant,
    ) {
        if self.todo.is_empty() || !self.remote_wants.is_empty() || !self.local_wants.is_empty() {
            return;
        }
        let mut known = peer.known.lock();
        let Known {
            routes,
            grants,
            failure,
            ..
        } = &mut *known;
        let request = REQUEST
            .min(peer.shared.context.settings.chunk_size)
            .min(routes.largest_message());
        let mut todo = std::mem::take(&mut self.todo);
        todo.retain(|&span| {
            if outcomes[span.job].is_err() {
                return false;
            }
            let job = jobs(span.job);
            let placed = match grants.get(job.target) {
                Some(remote) => peer.shared.cache.with_keys(job.local, |local| {
                    let ends = Ends {
                        job,
                        span,
                        local,
                        remote,
                        request,
                        began,
                    };
                    self.place(&ends, routes).map_err(|trouble| {
                        trouble.unwrap_or_else(|| TransportError::Broken(failure.clone()))
                    })
                }),
                None if self.revoked.contains(&job.target) => Err(Refusal::Revoked.into()),
                None => {
                    // Which rail to ask for depends on where the memory is, unless there is no choice.
                    self.remote_wants
                        .push((job.target, (routes.remote().len() == 1).then_some(0)));
                    Ok(false)
                }
            };
            placed.map_err(|trouble| outcomes[span.job] = Err(trouble)) == Ok(false)
        });
        self.todo = todo;
    }

    /// False if keys are wanted first. The error is `None` if no path is up.
    #[inline]
    fn place(
        &mut self,
        ends: &Ends<'_>,
        routes: &mut Routes,
    ) -> Result<bool, Option<TransportError>> {
        let &Ends {
            job,
            span,
            local,
            remote,
            began,
            ..
        } = ends;
        if job.write && !remote.writable {
            return Err(Some(Refusal::ReadOnly.into()));
        }
        if job.remote_offset + span.offset + span.len > remote.len {
            return Err(Some(Refusal::OutOfRange.into()));
        }
        let (ours, mut theirs) = (local.reach(began), remote.keys.reach(began));
        theirs.allowed &= !self.full_rails;
        self.has_detour |= ours.allowed & theirs.allowed != !0;
        let route = routes.between(ours, theirs);
        if route.is_empty() {
            return Err(local
                .refusal(began)
                .or(remote.keys.refusal(began))
                .cloned()
                .map(TransportError::Unsupported));
        }
        // The same span always takes the same paths, so that a warm batch needs no new registration.
        let stripes = (span.len / SMALLEST_STRIPE).clamp(1, route.len());
        let first = match job.target {
            Target::Exposure { slot, .. } if stripes < route.len() => {
                slot as usize + job.remote_offset / SMALLEST_STRIPE
            }
            _ => 0,
        };
        let paths = (0..stripes).map(|stripe| route[(first + stripe) % route.len()]);

        let wanted = self.remote_wants.len() + self.local_wants.len();
        for path in paths.clone() {
            self.remote_wants.extend(
                remote
                    .keys
                    .get(path.remote)
                    .is_none()
                    .then_some((job.target, Some(path.remote))),
            );
            self.local_wants.extend(
                local
                    .get(path.local)
                    .is_none()
                    .then_some((span.job, path.local)),
            );
        }
        if self.remote_wants.len() + self.local_wants.len() > wanted {
            return Ok(false);
        }
        let (share, end) = (
            span.len.div_ceil(stripes).next_multiple_of(4096),
            span.offset + span.len,
        );
        for (stripe, path) in paths.enumerate() {
            if let Some((local, remote)) = local.get(path.local).zip(remote.keys.get(path.remote)) {
                if self
                    .held
                    .last()
                    .is_none_or(|last| !Arc::ptr_eq(last, local))
                {
                    self.held.push(local.clone());
                }
                let start = span.offset + stripe * share;
                ends.cut(
                    start,
                    end.min(start + share),
                    &local.keys,
                    remote,
                    self.strand(path),
                );
            }
        }
        Ok(true)
    }

    #[inline]
    pub fn strand(&mut self, path: Path) -> &mut Strand {
        let index = self
            .strands
            .iter()
            .position(|strand| strand.path == path)
            .unwrap_or_else(|| {
                self.strands.push(Strand::new(path));
                self.strands.len() - 1
            });
        &mut self.strands[index]
    }
}

/// A span, with what is known of the memory at both its ends.
struct Ends<'a> {
    job: Job<'a>,
    span: Span,
    local: &'a LocalKeys,
    remote: &'a Remote,
    request: usize,
    began: Instant,
}

impl Ends<'_> {
    /// Cuts the job's bytes from `offset` to `end` into requests, none of which crosses a region's boundary.
    #[inline]
    fn cut(&self, mut offset: usize, end: usize, local: &Keys, remote: &Keys, strand: &mut Strand) {
        let Self { job, span, .. } = self;
        let local_start = job.local.offset_in_whole() + job.local_offset;
        while offset < end {
            let (local, lkey, local_room) = local.locate(local_start + offset);
            let (remote, rkey, remote_room) = remote.locate(job.remote_offset + offset);
            let len = (end - offset)
                .min(self.request)
                .min(local_room)
                .min(remote_room);
            let request = WorkRequest {
                write: job.write,
                len: len as u32,
                local,
                lkey,
                remote,
                rkey,
            };
            strand
                .window
                .push(request, span.job, offset, self.remote.location);
            offset += len;
        }
    }
}
