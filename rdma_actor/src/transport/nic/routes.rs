//! Chooses the paths that carry a transfer to one owner.
//!
//! A route is computed on first use, and cached until a rail or a failure changes. A path that has
//! failed *backs off*: routes leave it out for a while, and for longer after each failure in a row.
//!
//! There is no I/O here, and the time is passed in.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{
    contract::PortAddress,
    topology::{RailSet, contains},
};

/// How long a path backs off after its first failure. Each failure in a row doubles that.
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(64);

/// A path: one of our rails and one of the owner's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RailPath {
    pub local: u8,
    pub remote: u8,
}

type Route = SmallVec<[RailPath; 8]>;

/// Which rails suit the memory at one end of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Preference {
    /// The rails that are nearest to it.
    pub near: RailSet,
    /// The rails that it can use at all.
    pub allowed: RailSet,
}

impl Preference {
    pub const ANY: Self = Self {
        near: RailSet::MAX,
        allowed: RailSet::MAX,
    };
}

/// The state of a path that has not worked since it last failed.
struct Backoff {
    delay: Duration,
    /// `None` once the path may be tried again.
    until: Option<Instant>,
}

/// The routes to one owner.
pub struct Routes<A> {
    /// Each rail's address, while it is up.
    local: Vec<Option<A>>,
    remote: Vec<Option<A>>,
    backoffs: FxHashMap<RailPath, Backoff>,
    /// Routes by the local and the remote preference.
    cached: FxHashMap<(Preference, Preference), Route>,
    revision: u64,
}

impl<A: PortAddress> Routes<A> {
    pub fn new(local: Vec<Option<A>>, remote: Vec<Option<A>>) -> Self {
        Self {
            local,
            remote,
            backoffs: FxHashMap::default(),
            cached: FxHashMap::default(),
            revision: 1,
        }
    }

    /// Takes note of both ends' rails. A path gets a fresh start if either of its ends has changed.
    pub fn set_rails(&mut self, local: Vec<Option<A>>, remote: Vec<Option<A>>) {
        let is_same = |old: &[_], new: &[_], rail| old.get(rail) == new.get(rail);
        self.backoffs.retain(|path, _| {
            is_same(&self.local, &local, usize::from(path.local))
                && is_same(&self.remote, &remote, usize::from(path.remote))
        });

        self.local = local;
        self.remote = remote;
        self.invalidate();
    }

    fn invalidate(&mut self) {
        self.cached.clear();
        self.revision += 1;
    }

    /// Grows whenever a route may have changed.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// The owner's rails.
    pub fn remote(&self) -> &[Option<A>] {
        &self.remote
    }

    /// The most bytes in a work request that every port takes.
    pub fn largest_message(&self) -> usize {
        let ports = self.local.iter().chain(&self.remote).flatten();
        let smallest = ports.map(A::largest_message).min();
        smallest.unwrap_or(usize::MAX).max(1)
    }

    /// Whether a rail is down or not configured, or a path is backing off. Any of these may pass,
    /// so it is worth looking again later.
    pub fn is_degraded(&self) -> bool {
        let is_unready = |rail: &Option<A>| rail.is_none_or(|port| !port.is_configured());
        let is_waiting = |backoff: &Backoff| backoff.until.is_some();

        self.local.iter().chain(&self.remote).any(is_unready)
            || self.backoffs.values().any(is_waiting)
    }

    /// Makes a path back off.
    pub fn failed(&mut self, path: RailPath, now: Instant) {
        let backoff = self.backoffs.entry(path).or_insert(Backoff {
            delay: FIRST_BACKOFF / 2,
            until: None,
        });

        // Runs that fail together count once.
        if backoff.until.is_none() {
            backoff.delay = (backoff.delay * 2).min(LONGEST_BACKOFF);
            backoff.until = Some(now + backoff.delay);
            self.invalidate();
        }
    }

    /// Forgets a path's failures.
    pub fn worked(&mut self, path: RailPath) {
        if self.backoffs.remove(&path).is_some() {
            self.invalidate();
        }
    }

    /// Puts back in use the paths whose backoff is over by `now`.
    pub fn end_due_backoffs(&mut self, now: Instant) {
        self.end_backoffs(|until| until <= now);
    }

    /// Puts every path back in use.
    pub fn end_all_backoffs(&mut self) {
        self.end_backoffs(|_| true);
    }

    fn end_backoffs(&mut self, should_end: impl Fn(Instant) -> bool) {
        let mut has_ended_any = false;
        for backoff in self.backoffs.values_mut() {
            if backoff.until.is_some_and(&should_end) {
                backoff.until = None;
                has_ended_any = true;
            }
        }

        if has_ended_any {
            self.invalidate();
        }
    }

    /// Whether any path at all can be used now.
    pub fn has_a_path(&mut self) -> bool {
        !self.between(Preference::ANY, Preference::ANY).is_empty()
    }

    /// The paths to stripe a transfer over. It is empty if none can be used.
    pub fn between(&mut self, local: Preference, remote: Preference) -> &[RailPath] {
        self.cached.entry((local, remote)).or_insert_with(|| {
            let mut paths = candidates(&self.local, &self.remote);
            paths.retain(|path| {
                let backoff = self.backoffs.get(path);
                backoff.is_none_or(|backoff| backoff.until.is_none())
                    && contains(local.allowed, path.local)
                    && contains(remote.allowed, path.remote)
            });

            nearest_disjoint(paths, local.near, remote.near)
        })
    }
}

/// Picks paths of which no two share a port. They are near the memory at both ends if any are, else
/// at one end, else at neither.
fn nearest_disjoint(paths: Vec<RailPath>, local_near: RailSet, remote_near: RailSet) -> Route {
    let near_ends = |path: &RailPath| {
        u8::from(contains(local_near, path.local)) + u8::from(contains(remote_near, path.remote))
    };
    let best = paths.iter().map(near_ends).max();

    let mut route = Route::new();
    for path in paths {
        let shares_a_port =
            |taken: &RailPath| taken.local == path.local || taken.remote == path.remote;
        if Some(near_ends(&path)) == best && !route.iter().any(shares_a_port) {
            route.push(path);
        }
    }
    route
}

/// The paths that may work, likeliest first.
fn candidates<A: PortAddress>(local: &[Option<A>], remote: &[Option<A>]) -> Vec<RailPath> {
    let mut configured = Vec::new();
    let mut unconfigured = Vec::new();

    for (local_rail, ours) in rails_up(local) {
        for (remote_rail, theirs) in rails_up(remote) {
            // Separate rails are often not routed to each other. So a port that has a neighbour on
            // its own subnet is paired with neighbours only.
            let may_be_routed = ours.is_compatible_with(theirs)
                && !has_neighbour(ours, remote)
                && !has_neighbour(theirs, local);
            if !are_neighbours(ours, theirs) && !may_be_routed {
                continue;
            }

            let path = RailPath {
                local: local_rail,
                remote: remote_rail,
            };
            if ours.is_configured() {
                configured.push(path);
            } else {
                unconfigured.push(path);
            }
        }
    }

    // A port that is not configured serves only if there is nothing else.
    let mut paths = if configured.is_empty() {
        unconfigured
    } else {
        configured
    };

    // Ports in the same position go together, which is how rail-optimised fabrics are cabled.
    paths.sort_by_key(|path| path.local != path.remote);
    paths
}

/// The index and the address of each rail that is up.
fn rails_up<A>(rails: &[Option<A>]) -> impl Iterator<Item = (u8, &A)> {
    (0..)
        .zip(rails)
        .filter_map(|(index, rail)| Some((index, rail.as_ref()?)))
}

fn are_neighbours<A: PortAddress>(a: &A, b: &A) -> bool {
    a.is_compatible_with(b) && a.shares_subnet_with(b)
}

fn has_neighbour<A: PortAddress>(port: &A, others: &[Option<A>]) -> bool {
    rails_up(others).any(|(_, other)| are_neighbours(port, other))
}

#[cfg(test)]
mod tests {
    use super::{
        super::testing::{TestAddress, on},
        *,
    };

    const ANY: Preference = Preference::ANY;

    fn route(
        routes: &mut Routes<TestAddress>,
        local: Preference,
        remote: Preference,
    ) -> Vec<(u8, u8)> {
        let paths = routes.between(local, remote);
        paths.iter().map(|path| (path.local, path.remote)).collect()
    }

    fn pairs(local: &[Option<TestAddress>], remote: &[Option<TestAddress>]) -> Vec<(u8, u8)> {
        route(&mut Routes::new(local.to_vec(), remote.to_vec()), ANY, ANY)
    }

    #[test]
    fn ports_pair_by_subnet_then_by_position() {
        assert_eq!(pairs(&[on(1), on(2)], &[on(2), on(1)]), [(0, 1), (1, 0)]);
        assert_eq!(pairs(&[on(1), on(2)], &[on(8), on(9)]), [(0, 0), (1, 1)]);
        assert_eq!(pairs(&[on(1), on(2)], &[None, on(2)]), [(1, 1)]);
    }

    #[test]
    fn unconfigured_ports_serve_last_and_incompatible_ones_never() {
        assert_eq!(pairs(&[on(0), on(2)], &[on(0), on(2)]), [(1, 1)]);
        assert_eq!(pairs(&[on(0)], &[on(0)]), [(0, 0)]);

        let foreign = TestAddress {
            protocol: 1,
            subnet: 1,
        };
        assert_eq!(pairs(&[on(1)], &[Some(foreign)]), []);
    }

    #[test]
    fn near_ports_serve_until_they_fail_or_refuse_the_memory() {
        let mut routes = Routes::new(vec![on(1), on(1)], vec![on(1), on(1)]);
        let first = Preference { near: 0b01, ..ANY };
        let second = Preference { near: 0b10, ..ANY };
        assert_eq!(route(&mut routes, first, second), [(0, 1)]);

        let refused = Preference {
            allowed: 0b10,
            ..first
        };
        assert_eq!(route(&mut routes, refused, second), [(1, 1)]);

        let nearest = RailPath {
            local: 0,
            remote: 1,
        };
        routes.failed(nearest, Instant::now());
        assert_eq!(route(&mut routes, first, second), [(0, 0), (1, 1)]);
    }

    #[test]
    fn a_failed_path_backs_off_longer_each_time_until_it_works_or_its_port_changes() {
        let mut routes = Routes::new(vec![on(1)], vec![on(1)]);
        let path = RailPath {
            local: 0,
            remote: 0,
        };
        let mut now = Instant::now();
        let mut backoff_seconds = |routes: &mut Routes<_>| {
            routes.failed(path, now);
            routes.failed(path, now);

            let seconds = (1..).find(|_| {
                now += Duration::from_secs(1);
                routes.end_due_backoffs(now);
                routes.has_a_path()
            });
            seconds.unwrap()
        };

        for expected in [1, 2, 4, 8, 16, 32, 64, 64] {
            assert_eq!(backoff_seconds(&mut routes), expected);
        }
        routes.worked(path);
        assert_eq!(backoff_seconds(&mut routes), 1);

        routes.failed(path, now);
        routes.set_rails(vec![on(1)], vec![None]);
        assert!(routes.is_degraded());
        routes.set_rails(vec![on(1)], vec![on(1)]);
        assert_eq!(route(&mut routes, ANY, ANY), [(0, 0)]);
    }
}
