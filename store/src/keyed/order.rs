//! Makes one client's calls on a key take effect in the order in which they were made.
//!
//! A call takes its place in the queues of all its keys at once, and only ever waits for earlier calls. So no two calls
//! wait for each other.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Call {
    Read,
    Write,
    /// One rank's part of a put, which can't end without the other ranks' parts.
    Shard {
        rank: usize,
    },
}

#[derive(Default)]
pub(super) struct CallOrder(Mutex<Queues>);

#[derive(Default)]
struct Queues {
    next_number: u64,
    by_key: HashMap<String, Queue>,
}

/// The calls that have not ended, by number. Each token is cancelled at its call's end.
#[derive(Default)]
struct Queue {
    reads: BTreeMap<u64, CancellationToken>,
    writes: BTreeMap<u64, (Call, CancellationToken)>,
}

impl Queue {
    /// The end of an earlier call that this one must wait for.
    fn blocker(&self, number: u64, call: Call) -> Option<&CancellationToken> {
        let mut writes = self.writes.range(..number);
        let mut before = number;
        if let Call::Shard { .. } = call {
            if let Some((_, (_, ended))) = writes.clone().rfind(|(_, (other, _))| *other == call) {
                return Some(ended);
            }
            // One client may put for several ranks. Whatever came after another rank's part waits for this one.
            let other_rank = writes.find(|(_, (other, _))| matches!(other, Call::Shard { .. }));
            before = other_rank.map_or(number, |(number, _)| *number);
        }

        let write = self.writes.range(..before).next_back();
        let write = write.map(|(_, (_, ended))| ended);
        if call == Call::Read {
            return write;
        }
        let read = self.reads.range(..before).next_back();
        write.or(read.map(|(_, ended)| ended))
    }
}

impl CallOrder {
    pub fn enter(self: &Arc<Self>, keys: Vec<String>, call: Call) -> Place {
        let ended = CancellationToken::new();
        let mut queues = self.0.lock();
        let number = queues.next_number;
        queues.next_number += 1;
        for key in &keys {
            let queue = queues.by_key.entry(key.clone()).or_default();
            match call {
                Call::Read => drop(queue.reads.insert(number, ended.clone())),
                _ => drop(queue.writes.insert(number, (call, ended.clone()))),
            }
        }
        Place {
            order: self.clone(),
            keys,
            number,
            call,
            ended,
        }
    }
}

/// A call's place. Later calls go on once it is dropped.
pub(super) struct Place {
    order: Arc<CallOrder>,
    keys: Vec<String>,
    number: u64,
    call: Call,
    ended: CancellationToken,
}

impl Place {
    pub async fn turn(&self) {
        for key in &self.keys {
            while let Some(ended) = self.blocker(key) {
                ended.cancelled().await;
            }
        }
    }

    fn blocker(&self, key: &str) -> Option<CancellationToken> {
        let queues = self.order.0.lock();
        queues.by_key[key].blocker(self.number, self.call).cloned()
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut queues = self.order.0.lock();
        for key in &self.keys {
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
            queues.by_key.shrink_to(64);
        }
        drop(queues);
        self.ended.cancel();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::{Call::*, *};

    fn places(calls: &[(&str, Call)]) -> Vec<Place> {
        let order = Arc::<CallOrder>::default();
        let keys = |letters: &str| letters.chars().map(String::from).collect();
        let enter = |(letters, call): &(&str, Call)| order.enter(keys(letters), *call);
        calls.iter().map(enter).collect()
    }

    fn may_go(places: &[Place]) -> Vec<bool> {
        let may_go = |place: &Place| place.turn().now_or_never().is_some();
        places.iter().map(may_go).collect()
    }

    #[test]
    fn reads_share_a_key_and_writes_take_turns() {
        let mut places = places(&[
            ("a", Read),
            ("a", Read),
            ("ab", Write),
            ("b", Read),
            ("c", Write),
        ]);
        assert_eq!(may_go(&places), [true, true, false, false, true]);
        places.remove(1);
        assert_eq!(may_go(&places), [true, false, false, true]);
        places.remove(0);
        assert_eq!(may_go(&places), [true, false, true]);
    }

    #[test]
    fn a_call_that_is_dropped_lets_none_overtake_an_earlier_one() {
        let mut places = places(&[("a", Write), ("a", Write), ("a", Read)]);
        places.remove(1);
        assert_eq!(may_go(&places), [true, false]);
    }

    #[test]
    fn the_parts_of_one_put_go_together_whatever_came_between_them() {
        let [first, second] = [0, 1].map(|rank| ("a", Shard { rank }));
        let mut places = places(&[("a", Write), first, ("a", Read), first, second, second]);
        assert_eq!(may_go(&places), [true, false, false, false, false, false]);
        places.remove(0);
        assert_eq!(may_go(&places), [true, false, false, true, false]);
    }
}
