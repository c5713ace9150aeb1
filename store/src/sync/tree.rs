//! Which earlier pulls a new pull reads from.
//!
//! A few hosts form a chain, in which each sends the model once. Every hop adds a little time, so
//! many hosts form trees. A plain tree would have a host send the model twice, and so take twice as
//! long. So the chunks are dealt into [`STRIPES`] stripes, each with a tree of its own. A host
//! passes every stripe on once, and one of them twice. It sends a quarter more than the model, and
//! the depth grows with the logarithm of the number of hosts.
//!
//! A pull is only ever given earlier pulls, so no two wait for each other. Only the first pull on
//! a host is in the trees, and the others there read from it.

use std::{
    collections::{HashSet, VecDeque},
    net::IpAddr,
};

use super::protocol::{RelayedPull, Upstreams};

const STRIPES: usize = 4;
/// From this many hosts on, a chain's hops cost more than a tree's extra quarter.
const TREE_HOSTS: usize = 32;
/// How many earlier pulls a new one is told of for each stripe. If all fail it, it reads from the
/// trainer.
pub(super) const MAX_UPSTREAMS: usize = 8;

pub(super) fn host_of(pull: &RelayedPull) -> IpAddr {
    pull.relay.proc().address().ip()
}

/// The upstreams of a pull on `host`. `earlier` has those of the same version in the order in which
/// they began, and subscribers on `hosts` hosts may follow.
pub(super) fn choose(earlier: &[RelayedPull], host: IpAddr, hosts: usize) -> Upstreams {
    let has_neighbour = earlier.iter().any(|pull| host_of(pull) == host);
    if hosts < TREE_HOSTS || has_neighbour {
        return vec![chain(earlier, host)];
    }

    let mut seen = HashSet::new();
    let is_first_there = |pull: &&RelayedPull| seen.insert(host_of(pull));
    let nodes: Vec<_> = earlier.iter().filter(is_first_there).collect();

    let upstreams = |stripe| {
        let ancestors = ancestors(nodes.len(), stripe).into_iter();
        ancestors.map(|node| nodes[node].clone()).collect()
    };
    (0..STRIPES).map(upstreams).collect()
}

/// Those on the same host come first, and then the most recent, which nobody follows yet.
fn chain(earlier: &[RelayedPull], host: IpAddr) -> Vec<RelayedPull> {
    let mut upstreams: Vec<_> = earlier.iter().rev().collect();
    upstreams.sort_by_key(|upstream| host_of(upstream) != host);
    upstreams.into_iter().take(MAX_UPSTREAMS).cloned().collect()
}

/// The nearest ancestors of a node in one stripe's tree, from its parent up.
fn ancestors(node: usize, stripe: usize) -> Vec<usize> {
    let parents = parents(node + 1, stripe);
    let upwards = std::iter::successors(parents[node], |parent| parents[*parent]);
    upwards.take(MAX_UPSTREAMS).collect()
}

/// Each node's parent in one stripe's tree. Each takes the place that has been free the longest.
fn parents(nodes: usize, stripe: usize) -> Vec<Option<usize>> {
    let mut parents = Vec::with_capacity(nodes);
    let mut free_places = VecDeque::new();

    for node in 0..nodes {
        parents.push(free_places.pop_front());

        free_places.push_back(node);
        if node % STRIPES == stripe {
            free_places.push_back(node);
        }
    }
    parents
}

#[cfg(test)]
mod tests {
    use actix_mesh::ActorId;

    use super::*;

    fn pull_on(host: usize) -> RelayedPull {
        let proc = format!("10.0.{}.{}:1#1", host / 256, host % 256);
        RelayedPull {
            relay: ActorId::new(proc.parse().unwrap(), "relay"),
            pull_id: host as u64,
        }
    }

    #[test]
    fn a_thousand_hosts_are_few_hops_deep_and_none_sends_over_a_quarter_more() {
        let pulls: Vec<_> = (0..1000).map(pull_on).collect();
        let mut stripes_sent = vec![0; pulls.len()];
        let mut depths = vec![[1; STRIPES]; pulls.len()];

        for (node, pull) in pulls.iter().enumerate().skip(1) {
            let upstreams = choose(&pulls[..node], host_of(pull), pulls.len());
            assert_eq!(upstreams.len(), STRIPES);

            for (stripe, upstreams) in upstreams.iter().enumerate() {
                let parent = upstreams[0].pull_id as usize;
                stripes_sent[parent] += 1;
                depths[node][stripe] = depths[parent][stripe] + 1;
            }
        }

        let deepest = |nodes: usize| depths[..nodes].iter().flatten().max().copied();
        assert_eq!(stripes_sent.iter().max(), Some(&(STRIPES + 1)));
        assert_eq!([deepest(32), deepest(1000)], [Some(12), Some(27)]);
    }

    #[test]
    fn few_hosts_form_a_chain_and_a_host_takes_a_version_in_once() {
        let pulls: Vec<_> = (0..3).map(pull_on).collect();
        let first_choices = |host, hosts| {
            let upstreams = choose(&pulls, host_of(&pull_on(host)), hosts);
            Vec::from_iter(upstreams.iter().map(|stripe| stripe[0].pull_id))
        };

        assert_eq!(first_choices(3, 4), [2]);
        assert_eq!(first_choices(1, 1000), [1]);
    }
}
