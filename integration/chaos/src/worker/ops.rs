//! Reads, writes and batches, each recorded with its outcome.

use std::time::Duration;

use actix_mesh::BoxError;
use actix_rdma::{Batch, Completion, Handle, Region, Transfer};
use tokio::time::timeout;

use super::{memory::Versioned, shared::Shared};
use crate::history::{Event, Haste, Op, Place, Target};

/// No fault lasts this long.
const LONG_DEADLINE: Duration = Duration::from_secs(90);

fn read_op(remote: &Handle, len: usize, target: Target, haste: Haste) -> Op {
    Op {
        owner: remote.owner().first(),
        is_write: false,
        len,
        target,
        haste,
    }
}

/// One read of a batch.
struct Part<'a> {
    handle: &'a Handle,
    /// What the memory holds, if the read succeeds.
    from: &'a Versioned,
    start: usize,
    len: usize,
    target: Target,
}

impl Shared {
    /// One op in three is hasty.
    pub(super) fn haste(&self) -> Haste {
        self.choose(&[Haste::Patient, Haste::Patient, Haste::Hasty])
    }

    /// Runs a transfer, and records its outcome. A hasty one may time out, be cancelled or be
    /// dropped.
    async fn execute(&self, op: Op, transfer: Transfer<'_, Region>) -> Option<Completion> {
        let ended = match op.haste {
            Haste::Patient => transfer.timeout(LONG_DEADLINE).start().await,
            Haste::Hasty if self.pick(2) == 0 => {
                transfer.timeout(self.short_deadline()).start().await
            }
            Haste::Hasty => {
                let mut in_flight = transfer.timeout(LONG_DEADLINE).start();
                match timeout(self.short_deadline(), &mut in_flight).await {
                    Ok(ended) => ended,
                    // A dropped write is a failed one too.
                    Err(_) if op.is_write && self.pick(2) == 0 => return None,
                    Err(_) => {
                        in_flight.cancel();
                        in_flight.await
                    }
                }
            }
        };

        let ended = ended.map(|(_, done)| done).map_err(|failed| failed.error);
        self.record(Event::Ended {
            op,
            outcome: ended.clone().map(|done| done.transport()),
        });
        ended.ok()
    }

    /// True if it succeeded.
    pub(super) async fn write(
        &self,
        remote: &Handle,
        source: &Region,
        target: Target,
        haste: Haste,
    ) -> bool {
        let op = Op {
            is_write: true,
            ..read_op(remote, source.len(), target, haste)
        };

        let write = self.rdma.write(remote, source.clone());
        self.execute(op, write).await.is_some()
    }

    /// A read whose bytes don't matter. True if it succeeded.
    pub(super) async fn touch(&self, remote: &Handle, target: Target) -> bool {
        let remote = remote.slice(..100).expect("it is longer");
        let local = self.memory(100, self.seed());

        let op = read_op(&remote, 100, target, Haste::Patient);
        self.execute(op, self.rdma.read(&remote, local))
            .await
            .is_some()
    }

    /// Reads all of the memory or some of it, and gives the destination back.
    pub(super) async fn read(&self, from: &Versioned, target: Target, haste: Haste) -> Region {
        let start = match self.pick(2) {
            0 => 0,
            _ => self.pick(from.handle.len() + 1),
        };
        let remote = from.handle.slice(start..).expect("it starts within");
        let local = self.memory(remote.len(), self.seed());

        let was_demanded = self.pick(4) == 0;
        let mut read = self.rdma.read(&remote, local.clone());
        if was_demanded {
            read = read.version(from.version);
        }

        let op = read_op(&remote, remote.len(), target, haste);
        if let Some(done) = self.execute(op, read).await {
            self.record(Event::Versions {
                read: vec![done.version()],
                known: from.version,
                was_demanded,
            });
            self.compare_read(from, start, &local, done);
        }

        local
    }

    /// Compares what was read with the version that the read says it got.
    fn compare_read(&self, from: &Versioned, start: usize, local: &Region, done: Completion) {
        let seed = from.seed + done.version().unwrap_or(0);
        self.compare(Place::Read(done.transport()), local, seed, start);
    }

    /// One batch of three parts of changing memory, some steady memory, and a handle that must fail
    /// alone.
    pub(super) async fn read_batch(
        &self,
        changing: &Versioned,
        steady: &Versioned,
        revoked: &Handle,
    ) -> Result<(), BoxError> {
        let third = changing.handle.len() / 3;
        let changing_part = |index: usize| Part {
            handle: &changing.handle,
            from: changing,
            start: index * third,
            len: third,
            target: Target::Changing,
        };
        let revoked_part = Part {
            handle: revoked,
            from: steady,
            start: 0,
            len: 1000,
            target: Target::Revoked,
        };
        let steady_part = Part {
            handle: &steady.handle,
            from: steady,
            start: self.pick(1 << 20),
            len: self.pick(400_000),
            target: Target::Steady,
        };

        let parts = [
            changing_part(0),
            revoked_part,
            changing_part(2),
            steady_part,
            changing_part(1),
        ];
        let read = self.read_parts(&parts).await?;

        self.record(Event::Versions {
            read,
            known: changing.version,
            was_demanded: false,
        });
        Ok(())
    }

    /// Reads the parts as one batch, and gives the versions of the changing ones that succeeded.
    async fn read_parts(&self, parts: &[Part<'_>]) -> Result<Vec<Option<u64>>, BoxError> {
        let mut batch = Batch::new();
        let mut locals = Vec::new();
        for part in parts {
            let remote = part.handle.slice(part.start..part.start + part.len)?;
            let local = self.memory(part.len, self.seed());
            batch.read(&remote, local.clone())?;
            locals.push(local);
        }

        let ended = self.rdma.run(&batch).timeout(LONG_DEADLINE).await;
        let report = ended.unwrap_or_else(|failed| failed.report);

        let mut versions = Vec::new();
        for ((part, local), outcome) in parts.iter().zip(locals).zip(report.outcomes()) {
            self.record(Event::Ended {
                op: read_op(part.handle, part.len, part.target, Haste::Patient),
                outcome: outcome.map(|done| done.transport()).map_err(Clone::clone),
            });

            let Ok(done) = outcome else {
                continue;
            };
            self.compare_read(part.from, part.start, &local, done);
            if part.target == Target::Changing {
                versions.push(done.version());
            }
        }
        Ok(versions)
    }
}
