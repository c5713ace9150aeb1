//! Reads, writes and batches, each recorded with its outcome.

use std::time::Duration;

use actix_mesh::BoxError;
use actix_rdma::{Batch, Completion, Handle, Region, Transfer};
use tokio::time::timeout;

use super::{Shared, owner::Versioned};
use crate::history::{Event, Haste, Op, Place, Target};

/// No fault lasts this long.
const LONG_DEADLINE: Duration = Duration::from_secs(90);

fn describe(remote: &Handle, is_write: bool, len: usize, target: Target, haste: Haste) -> Op {
    Op {
        owner: remote.owner(),
        is_write,
        len,
        target,
        haste,
    }
}

impl Shared {
    pub(super) fn haste(&self) -> Haste {
        self.choose(&[Haste::Patient, Haste::Patient, Haste::Hasty])
    }

    async fn carry(&self, op: Op, transfer: Transfer<'_, Region>) -> Option<Completion> {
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
        self.note(Event::Ended {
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
        let op = describe(remote, true, source.len(), target, haste);
        self.carry(op, self.rdma.write(remote, source.clone()))
            .await
            .is_some()
    }

    /// A read whose bytes don't matter. True if it succeeded.
    pub(super) async fn touch(&self, remote: &Handle, target: Target) -> bool {
        let (remote, local) = (
            remote.slice(..100).expect("it is longer"),
            self.memory(100, self.seed()),
        );
        self.carry(
            describe(&remote, false, 100, target, Haste::Patient),
            self.rdma.read(&remote, local),
        )
        .await
        .is_some()
    }

    /// Reads all of the memory or some of it, and gives the destination back.
    pub(super) async fn read(&self, from: &Versioned, target: Target, haste: Haste) -> Region {
        let whole = from.handle.len();
        let start = if self.pick(2) == 0 {
            0
        } else {
            self.pick(whole + 1)
        };
        let remote = from.handle.slice(start..).expect("it starts within");
        let (local, was_demanded) = (self.memory(remote.len(), self.seed()), self.pick(4) == 0);
        let read = self.rdma.read(&remote, local.clone());
        let read = if was_demanded {
            read.version(from.version)
        } else {
            read
        };
        if let Some(done) = self
            .carry(describe(&remote, false, remote.len(), target, haste), read)
            .await
        {
            self.note(Event::Versions {
                read: vec![done.version()],
                known: from.version,
                was_demanded,
            });
            self.compare_read(from, start, &local, done);
        }
        local
    }

    fn compare_read(&self, from: &Versioned, start: usize, local: &Region, done: Completion) {
        self.compare(
            Place::Read(done.transport()),
            local,
            from.seed + done.version().unwrap_or(0),
            start,
        );
    }

    /// One batch of three parts of changing memory, some steady memory, and a handle that must fail alone.
    pub(super) async fn read_batch(
        &self,
        changing: &Versioned,
        steady: &Versioned,
        revoked: &Handle,
    ) -> Result<(), BoxError> {
        let third = changing.handle.len() / 3;
        let parts = [
            (changing, &changing.handle, 0, third, Target::Changing),
            (steady, revoked, 0, 1000, Target::Revoked),
            (
                changing,
                &changing.handle,
                2 * third,
                third,
                Target::Changing,
            ),
            (
                steady,
                &steady.handle,
                self.pick(1 << 20),
                self.pick(400_000),
                Target::Steady,
            ),
            (changing, &changing.handle, third, third, Target::Changing),
        ];
        let (mut batch, mut locals) = (Batch::new(), Vec::new());
        for (_, handle, start, len, _) in parts {
            let local = self.memory(len, self.seed());
            batch.read(&handle.slice(start..start + len)?, local.clone())?;
            locals.push(local);
        }
        let report = self
            .rdma
            .run(&batch)
            .timeout(LONG_DEADLINE)
            .await
            .unwrap_or_else(|failed| failed.report);
        let mut read = Vec::new();
        for (((from, handle, start, len, target), local), outcome) in
            parts.into_iter().zip(locals).zip(report.outcomes())
        {
            let op = describe(handle, false, len, target, Haste::Patient);
            self.note(Event::Ended {
                op,
                outcome: outcome.map(|done| done.transport()).map_err(Clone::clone),
            });
            if let Ok(done) = outcome {
                self.compare_read(from, start, &local, done);
                read.extend((target == Target::Changing).then(|| done.version()));
            }
        }
        self.note(Event::Versions {
            read,
            known: changing.version,
            was_demanded: false,
        });
        Ok(())
    }
}
