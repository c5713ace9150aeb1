//! Pairs messages with receives, by tag and sender, the oldest first. It has no I/O.

use std::collections::{VecDeque, hash_map::Entry};

use rustc_hash::FxHashMap;

/// The ranks that a receive takes a message from. A rank, or an array, slice or `Vec` of ranks, converts to it.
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

struct Queue<M, R> {
    messages: VecDeque<(usize, M)>,
    receives: VecDeque<(Source, R)>,
}

impl<M, R> Default for Queue<M, R> {
    fn default() -> Self {
        Self {
            messages: VecDeque::new(),
            receives: VecDeque::new(),
        }
    }
}

fn take_first<T>(queue: &mut VecDeque<T>, is_it: impl FnMut(&T) -> bool) -> Option<T> {
    queue.remove(queue.iter().position(is_it)?)
}

/// Messages `M` and receives `R` that wait for each other. A tag takes room only while something waits on it.
pub(crate) struct Matcher<M, R>(FxHashMap<u64, Queue<M, R>>);

impl<M, R> Default for Matcher<M, R> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<M, R> Matcher<M, R> {
    fn take<T>(&mut self, tag: u64, take: impl FnOnce(&mut Queue<M, R>) -> Option<T>) -> Option<T> {
        let Entry::Occupied(mut queue) = self.0.entry(tag) else {
            return None;
        };
        let taken = take(queue.get_mut());
        if queue.get().messages.is_empty() && queue.get().receives.is_empty() {
            queue.remove();
        }
        taken
    }

    /// Pairs a message with the oldest receive that takes it, or keeps it.
    pub fn arrive(&mut self, tag: u64, from: usize, message: M) -> Option<(M, R)> {
        match self.take(tag, |queue| {
            take_first(&mut queue.receives, |(source, _)| source.includes(from))
        }) {
            Some((_, receive)) => Some((message, receive)),
            None => {
                self.0
                    .entry(tag)
                    .or_default()
                    .messages
                    .push_back((from, message));
                None
            }
        }
    }

    /// Removes the oldest kept message that `is_it` picks, given its sender.
    pub fn take_message(&mut self, tag: u64, is_it: impl Fn(usize, &M) -> bool) -> Option<M> {
        let taken = self.take(tag, |queue| {
            take_first(&mut queue.messages, |(from, message)| is_it(*from, message))
        });
        taken.map(|(_, message)| message)
    }

    /// Keeps a receive for which [`Self::take_message`] found nothing.
    pub fn post(&mut self, tag: u64, source: Source, receive: R) {
        self.0
            .entry(tag)
            .or_default()
            .receives
            .push_back((source, receive));
    }

    pub fn take_receive(&mut self, tag: u64, is_it: impl Fn(&R) -> bool) -> Option<R> {
        let taken = self.take(tag, |queue| {
            take_first(&mut queue.receives, |(_, receive)| is_it(receive))
        });
        taken.map(|(_, receive)| receive)
    }

    /// Removes every receive whose source `is_it` picks.
    pub fn take_receives(&mut self, is_it: impl Fn(&Source) -> bool) -> Vec<R> {
        let mut taken = Vec::new();
        self.0.retain(|_, queue| {
            let (picked, kept) = queue
                .receives
                .drain(..)
                .partition::<Vec<_>, _>(|(source, _)| is_it(source));
            taken.extend(picked.into_iter().map(|(_, receive)| receive));
            queue.receives = kept.into();
            !(queue.messages.is_empty() && queue.receives.is_empty())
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
        let (mut messages, mut receives) = (VecDeque::new(), VecDeque::<(u64, Source, u32)>::new());
        for id in 0..20_000 {
            let (tag, rank) = (u64::MAX - rng.u64(..4), rng.usize(..4));
            let source =
                [Source::Any, rank.into(), [rank, rng.usize(..4)].into()][rng.usize(..3)].clone();
            if rng.bool() {
                let expected = take_first(&mut receives, |(at, source, _)| {
                    *at == tag && source.includes(rank)
                });
                assert_eq!(
                    matcher.arrive(tag, rank, id),
                    expected.as_ref().map(|receive| (id, receive.2))
                );
                messages.extend(expected.is_none().then_some((tag, rank, id)));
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
