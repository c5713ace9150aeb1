//! How many snapshots a publisher may have.

use std::time::{Duration, Instant};

use actix_rdma::HostMemory;

use super::versions::Room;
use crate::{Error, error::Result};

/// The last version, and the one being written, so that a commit that fails loses nothing.
const USUAL: usize = 2;
/// Beyond a number that was asked for, this many are always left for slow pulls.
const SPARE: usize = 2;
/// Reading the container's figures costs more than a small commit.
const REFRESH: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Default)]
pub(super) struct Budget {
    pub keep: Option<usize>,
    pub limit: Option<usize>,
    /// When it was read, the container's limit, and the memory that snapshots had or could have had.
    known: Option<(Instant, usize, usize)>,
}

impl Budget {
    /// For snapshots of `len` bytes. The publisher has `held` now, and pulls have pinned `pinned` of them.
    pub fn room(&mut self, len: usize, held: usize, pinned: usize) -> Result<Room> {
        let len = len.max(1);
        let capacity = match self.limit {
            Some(limit) => self.within(limit, len)?,
            None => {
                let (total, usable) = self.memory(len.saturating_mul(held));
                // Pulls were let in when more may have been free. The commit waits for them only if it has to.
                let beside_pulls = (pinned + 1).min(usable / len);
                self.by_default(total, usable, len)?.max(beside_pulls)
            }
        };
        Ok(Room {
            keep: self.keep.unwrap_or(USUAL),
            capacity,
        })
    }

    fn within(&self, limit: usize, len: usize) -> Result<usize> {
        let least = self.keep.unwrap_or(1);
        if limit / len < least {
            return Err(Error::Invalid(format!(
                "a memory limit of {limit} bytes can't hold {least} snapshots of {len}; raise it or keep fewer"
            )));
        }
        Ok(limit / len)
    }

    /// Half of what is free, so that the trainer and the host's other ranks keep the rest.
    fn by_default(&self, total: usize, usable: usize, len: usize) -> Result<usize> {
        let usable = usable.min(total);
        if usable < len {
            return Err(Error::Invalid(format!(
                "a snapshot takes {len} bytes, and only {usable} are free in this host or container; \
                 cast to a narrower type, use direct mode, or give a memory limit"
            )));
        }
        let least = match self.keep {
            Some(keep) => keep.saturating_add(SPARE).min(usable / len).max(keep),
            None => USUAL.min(usable / len),
        };
        Ok(least.max(usable / 2 / len))
    }

    fn memory(&mut self, held: usize) -> (usize, usize) {
        if let Some((read, total, usable)) = self.known
            && read.elapsed() < REFRESH
        {
            return (total, usable);
        }
        let memory = HostMemory::now();
        let usable = memory.available.saturating_add(held);
        self.known = Some((Instant::now(), memory.total, usable));
        (memory.total, usable)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_is_half_of_what_is_free_but_two_snapshots_where_they_fit() {
        let capacity = |usable, len| Budget::default().by_default(1000, usable, len).ok();
        assert_eq!(capacity(800, 10), Some(40));
        assert_eq!(capacity(5000, 10), Some(50));
        assert_eq!(capacity(800, 300), Some(2));
        assert_eq!(capacity(800, 500), Some(1));
        assert_eq!(capacity(800, 900), None);
    }
}
