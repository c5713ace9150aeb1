//! Pairs messages with receives, by tag and sender, the oldest first. It has no I/O.
//!
//! Whichever of the two comes first waits in its tag's queue. So no message in a queue suits any
//! receive in it, and a newcomer need only look for the first of the other kind that suits it.

use std::collections::{VecDeque, hash_map::Entry};

use rustc_hash::FxHashMap;

/// The ranks that a receive takes a message from. A rank, or an array, slice or `Vec` of ranks,
/// converts to it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// One rank.
    Rank(usize),
    /// Any of these ranks.
    Among(Vec<usize>),
    /// Any rank.
    Any,
}

impl Source {
    /// `None` stands for all.
    pub(crate) fn ranks(&self) -> Option<&[usize]> {
        match self {
            Self::Rank(rank) => Some(std::slice::from_ref(rank)),
            Self::Among(ranks) => Some(ranks),
            Self::Any => None,
        }
    }

    pub(crate) fn includes(&self, rank: usize) -> bool {
        self.ranks().is_none_or(|ranks| ranks.contains(&rank))
    }
}

impl From<usize> for Source {
    fn from(rank: usize) -> Self {
        Self::Rank(rank)
    }
}

impl From<Vec<usize>> for Source {
    fn from(ranks: Vec<usize>) -> Self {
        Self::Among(ranks)
    }
}

impl From<&[usize]> for Source {
    fn from(ranks: &[usize]) -> Self {
        Self::Among(ranks.to_vec())
    }
}

impl<const N: usize> From<[usize; N]> for Source {
    fn from(ranks: [usize; N]) -> Self {
        Self::Among(ranks.to_vec())
    }
}

/// What waits on one tag, the oldest first.
struct Queue<M, R> {
    /// Each with its sender.
    messages: VecDeque<(usize, M)>,
    receives: VecDeque<(Source, R)>,
}

impl<M, R> Queue<M, R> {
    fn is_empty(&self) -> bool {
        self.messages.is_empty() && self.receives.is_empty()
    }
}

impl<M, R> Default for Queue<M, R> {
    fn default() -> Self {
        Self {
            messages: VecDeque::new(),
            receives: VecDeque::new(),
        }
    }
}

fn take_first<T>(queue: &mut VecDeque<T>, is_wanted: impl FnMut(&T) -> bool) -> Option<T> {
    let index = queue.iter().position(is_wanted)?;
    queue.remove(index)
}

/// Messages `M` and receives `R` that wait for each other. A tag takes room only while something
/// waits on it.
pub(crate) struct Matcher<M, R>(FxHashMap<u64, Queue<M, R>>);

impl<M, R> Default for Matcher<M, R> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<M, R> Matcher<M, R> {
    /// Takes something out of a tag's queue, and drops the queue if that empties it.
    fn take<T>(&mut self, tag: u64, take: impl FnOnce(&mut Queue<M, R>) -> Option<T>) -> Option<T> {
        let Entry::Occupied(mut queue) = self.0.entry(tag) else {
            return None;
        };

        let taken = take(queue.get_mut());
        if queue.get().is_empty() {
            queue.remove();
        }
        taken
    }

    /// Pairs a message with the oldest receive that takes it, or keeps it.
    pub fn arrive(&mut self, tag: u64, from: usize, message: M) -> Option<(M, R)> {
        let waiting = self.take(tag, |queue| {
            take_first(&mut queue.receives, |(source, _)| source.includes(from))
        });
        if let Some((_, receive)) = waiting {
            return Some((message, receive));
        }

        let queue = self.0.entry(tag).or_default();
        queue.messages.push_back((from, message));
        None
    }

    /// Removes the oldest kept message that is wanted, given its sender.
    pub fn take_message(&mut self, tag: u64, is_wanted: impl Fn(usize, &M) -> bool) -> Option<M> {
        let (_, message) = self.take(tag, |queue| {
            take_first(&mut queue.messages, |(from, message)| {
                is_wanted(*from, message)
            })
        })?;
        Some(message)
    }

    /// Keeps a receive for which [`Self::take_message`] found nothing.
    pub fn post(&mut self, tag: u64, source: Source, receive: R) {
        let queue = self.0.entry(tag).or_default();
        queue.receives.push_back((source, receive));
    }

    /// Removes the oldest kept receive that is wanted.
    pub fn take_receive(&mut self, tag: u64, is_wanted: impl Fn(&R) -> bool) -> Option<R> {
        let (_, receive) = self.take(tag, |queue| {
            take_first(&mut queue.receives, |(_, receive)| is_wanted(receive))
        })?;
        Some(receive)
    }

    /// Removes every receive, of any tag, whose source is wanted.
    pub fn take_receives(&mut self, is_wanted: impl Fn(&Source) -> bool) -> Vec<R> {
        let mut taken = Vec::new();

        self.0.retain(|_, queue| {
            for (source, receive) in std::mem::take(&mut queue.receives) {
                if is_wanted(&source) {
                    taken.push(receive);
                } else {
                    queue.receives.push_back((source, receive));
                }
            }
            !queue.is_empty()
        });

        taken
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_matches_like_two_plain_lists_and_keeps_nothing_more() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut matcher = Matcher::default();
        let mut messages = VecDeque::new();
        let mut receives = VecDeque::<(u64, Source, u32)>::new();

        for id in 0..20_000 {
            let tag = u64::MAX - rng.u64(..4);
            let rank = rng.usize(..4);
            let sources = [Source::Any, rank.into(), [rank, rng.usize(..4)].into()];
            let source = sources[rng.usize(..3)].clone();

            if rng.bool() {
                let expected = take_first(&mut receives, |(at, source, _)| {
                    *at == tag && source.includes(rank)
                });
                assert_eq!(
                    matcher.arrive(tag, rank, id),
                    expected.as_ref().map(|receive| (id, receive.2))
                );
                if expected.is_none() {
                    messages.push_back((tag, rank, id));
                }
            } else {
                let expected = take_first(&mut messages, |(at, from, _)| {
                    *at == tag && source.includes(*from)
                });
                assert_eq!(
                    matcher.take_message(tag, |from, _| source.includes(from)),
                    expected.map(|message| message.2)
                );
                if expected.is_none() {
                    matcher.post(tag, source.clone(), id);
                    receives.push_back((tag, source, id));
                }
            }
        }

        for (tag, _, id) in messages {
            assert_eq!(
                matcher.take_message(tag, |_, message| *message == id),
                Some(id)
            );
        }
        assert_eq!(matcher.take_receives(|_| true).len(), receives.len());
        assert!(matcher.0.is_empty());
    }
}
