//! Makes one client's calls on a key take effect in the order in which they were made.
//!
//! It is a fair read-write lock for each key. A call joins the queues of all its keys at once, and
//! only ever waits for earlier calls, so no two calls wait for each other.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// How many keys the table has room for while no call is under way.
const IDLE_CAPACITY: usize = 64;

/// What a call does to its keys.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Access {
    Read,
    Write,
    /// One rank's part of a put, which can't end without the other ranks' parts.
    WriteShard {
        rank: usize,
    },
}

/// One lock guards all the queues, since a call must have the same place in each of its own.
#[derive(Default)]
pub(super) struct CallOrder(Mutex<Queues>);

#[derive(Default)]
struct Queues {
    /// Calls are numbered in the order in which they are made.
    next_number: u64,
    /// A key is here only while a call on it is under way.
    by_key: HashMap<String, Queue>,
}

/// The calls on one key that have not ended, by number.
#[derive(Default)]
struct Queue {
    reads: BTreeMap<u64, Call>,
    writes: BTreeMap<u64, Call>,
}

#[derive(Clone)]
struct Call {
    access: Access,
    /// Cancelled when the call ends.
    ended: CancellationToken,
}

impl Queue {
    /// An earlier call that the call `number` must wait for, if there is any.
    fn blocker(&self, number: u64, access: Access) -> Option<&Call> {
        match access {
            Access::Read => self.last_write_before(number),
            Access::Write => self.any_call_before(number),
            Access::WriteShard { .. } => self.blocker_of_shard(number, access),
        }
    }

    fn blocker_of_shard(&self, number: u64, access: Access) -> Option<&Call> {
        let mut earlier = self.writes.range(..number);

        // The puts of one rank go one at a time.
        if let Some((_, same_rank)) = earlier.clone().rfind(|(_, call)| call.access == access) {
            return Some(same_rank);
        }

        // One client may put for several ranks. Another rank's part waits for this one, and so does
        // whatever came after that. So this one goes in that part's place.
        let other_rank = earlier.find(|(_, call)| matches!(call.access, Access::WriteShard { .. }));
        match other_rank {
            Some((other_number, _)) => self.any_call_before(*other_number),
            None => self.any_call_before(number),
        }
    }

    fn last_write_before(&self, number: u64) -> Option<&Call> {
        let (_, write) = self.writes.range(..number).next_back()?;
        Some(write)
    }

    fn any_call_before(&self, number: u64) -> Option<&Call> {
        if let Some(write) = self.last_write_before(number) {
            return Some(write);
        }

        let (_, read) = self.reads.range(..number).next_back()?;
        Some(read)
    }
}

impl CallOrder {
    /// Puts a call at the end of its keys' queues. It may go on once its permit is granted.
    pub fn enqueue(self: &Arc<Self>, keys: Vec<String>, access: Access) -> Permit {
        let call = Call {
            access,
            ended: CancellationToken::new(),
        };

        let mut queues = self.0.lock();
        let number = queues.next_number;
        queues.next_number += 1;

        for key in &keys {
            let queue = queues.by_key.entry(key.clone()).or_default();
            let calls = match access {
                Access::Read => &mut queue.reads,
                Access::Write | Access::WriteShard { .. } => &mut queue.writes,
            };
            calls.insert(number, call.clone());
        }

        Permit {
            order: self.clone(),
            keys,
            number,
            call,
        }
    }
}

/// A call's place in the queues of its keys. Later calls go on once it is dropped.
pub(super) struct Permit {
    order: Arc<CallOrder>,
    keys: Vec<String>,
    number: u64,
    call: Call,
}

impl Permit {
    /// Waits until no earlier call is in the way.
    pub async fn granted(&self) {
        for key in &self.keys {
            while let Some(ended) = self.end_of_blocker(key) {
                ended.cancelled().await;
            }
        }
    }

    fn end_of_blocker(&self, key: &str) -> Option<CancellationToken> {
        let queues = self.order.0.lock();
        let blocker = queues.by_key[key].blocker(self.number, self.call.access)?;
        Some(blocker.ended.clone())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut queues = self.order.0.lock();
        for key in &self.keys {
            // A call may name a key twice.
            let Some(queue) = queues.by_key.get_mut(key) else {
                continue;
            };

            queue.reads.remove(&self.number);
            queue.writes.remove(&self.number);
            if queue.reads.is_empty() && queue.writes.is_empty() {
                queues.by_key.remove(key);
            }
        }

        if queues.by_key.is_empty() {
            queues.by_key.shrink_to(IDLE_CAPACITY);
        }
        drop(queues);

        self.call.ended.cancel();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::{Access::*, *};

    fn permits(calls: &[(&str, Access)]) -> Vec<Permit> {
        let order = Arc::<CallOrder>::default();
        let keys = |letters: &str| letters.chars().map(String::from).collect();
        let enqueue = |(letters, access): &(&str, Access)| order.enqueue(keys(letters), *access);
        calls.iter().map(enqueue).collect()
    }

    fn may_go(permits: &[Permit]) -> Vec<bool> {
        let may_go = |permit: &Permit| permit.granted().now_or_never().is_some();
        permits.iter().map(may_go).collect()
    }

    #[test]
    fn reads_share_a_key_and_writes_go_one_at_a_time() {
        let mut permits = permits(&[
            ("a", Read),
            ("a", Read),
            ("ab", Write),
            ("b", Read),
            ("c", Write),
        ]);
        assert_eq!(may_go(&permits), [true, true, false, false, true]);
        permits.remove(1);
        assert_eq!(may_go(&permits), [true, false, false, true]);
        permits.remove(0);
        assert_eq!(may_go(&permits), [true, false, true]);
    }

    #[test]
    fn a_call_that_is_dropped_lets_none_overtake_an_earlier_one() {
        let mut permits = permits(&[("a", Write), ("a", Write), ("a", Read)]);
        permits.remove(1);
        assert_eq!(may_go(&permits), [true, false]);
    }

    #[test]
    fn the_parts_of_one_put_go_together_whatever_came_between_them() {
        let [first, second] = [0, 1].map(|rank| ("a", WriteShard { rank }));
        let mut permits = permits(&[("a", Write), first, ("a", Read), first, second, second]);
        assert_eq!(may_go(&permits), [true, false, false, false, false, false]);
        permits.remove(0);
        assert_eq!(may_go(&permits), [true, false, false, true, false]);
    }
}
