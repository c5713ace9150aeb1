//! Which pairs of ports carry a transfer to one peer. There is no I/O here, and the time is passed in.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{pair::Address, topology::RailSet};

/// How long a path rests after its first failure. Each failure in a row doubles that, up to `LONGEST_REST`.
const FIRST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(64);

/// One of our rails and one of the peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Path {
    pub local: u8,
    pub remote: u8,
}

/// The rails at each end that a transfer would like, and those that it can use at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reach {
    pub near: RailSet,
    pub allowed: RailSet,
}

impl Reach {
    pub const ANY: Self = Self {
        near: !0,
        allowed: !0,
    };
}

struct Failure {
    rest: Duration,
    /// `None` once the rest is over.
    until: Option<Instant>,
}

#[derive(Default)]
pub struct Routes {
    /// Each rail's address while it is up.
    local: Vec<Option<Address>>,
    remote: Vec<Option<Address>>,
    failures: FxHashMap<Path, Failure>,
    known: FxHashMap<(Reach, Reach), SmallVec<[Path; 8]>>,
    /// Grows whenever a route may have changed.
    pub revision: u64,
}

impl Routes {
    /// Takes note of both ends' rails. A path gets a fresh start when either of its ends has changed.
    pub fn set_rails(&mut self, local: Vec<Option<Address>>, remote: Vec<Option<Address>>) {
        let same =
            |old: &[_], new: &[_], rail: u8| old.get(rail as usize) == new.get(rail as usize);
        self.failures.retain(|path, _| {
            same(&self.local, &local, path.local) && same(&self.remote, &remote, path.remote)
        });
        (self.local, self.remote) = (local, remote);
        self.known.clear();
        self.revision += 1;
    }

    pub fn remote(&self) -> &[Option<Address>] {
        &self.remote
    }

    /// The bytes in a request that every port takes.
    pub fn largest_message(&self) -> usize {
        let ports = self.local.iter().chain(&self.remote).flatten();
        ports
            .map(|port| port.limits.message as usize)
            .min()
            .unwrap_or(usize::MAX)
            .max(1)
    }

    /// Whether a rail is down or still lacks its address, or a path rests, so that it is worth looking again later.
    pub fn is_degraded(&self) -> bool {
        let is_unready = |rail: &Option<Address>| {
            rail.is_none_or(|port| port.gid.is_link_local() && port.lid.is_none())
        };
        self.local.iter().chain(&self.remote).any(is_unready)
            || self
                .failures
                .values()
                .any(|failure| failure.until.is_some())
    }

    pub fn failed(&mut self, path: Path, now: Instant) {
        let failure = self.failures.entry(path).or_insert(Failure {
            rest: FIRST_REST / 2,
            until: None,
        });
        // Runs that fail together count once.
        if failure.until.is_none() {
            failure.rest = (failure.rest * 2).min(LONGEST_REST);
            failure.until = Some(now + failure.rest);
            self.known.clear();
            self.revision += 1;
        }
    }

    pub fn worked(&mut self, path: Path) {
        if self.failures.remove(&path).is_some() {
            self.known.clear();
            self.revision += 1;
        }
    }

    /// Puts back the paths that have rested until `now`, or all of them.
    pub fn wake(&mut self, now: Option<Instant>) {
        for failure in self.failures.values_mut() {
            if failure
                .until
                .take_if(|until| now.is_none_or(|now| *until <= now))
                .is_some()
            {
                self.known.clear();
                self.revision += 1;
            }
        }
    }

    /// The paths to stripe over, no two on one port: near at both ends if possible, else at one, else any.
    pub fn between(&mut self, local: Reach, remote: Reach) -> &[Path] {
        let Self {
            known,
            local: ours,
            remote: theirs,
            failures,
            ..
        } = self;
        known.entry((local, remote)).or_insert_with(|| {
            let has = |set: RailSet, rail: u8| set >> rail & 1 == 1;
            let mut paths = candidates(ours, theirs);
            paths.retain(|path| has(local.allowed, path.local) && has(remote.allowed, path.remote));
            paths.retain(|path| {
                failures
                    .get(path)
                    .is_none_or(|failure| failure.until.is_none())
            });
            let near_ends = |path: &Path| {
                u8::from(has(local.near, path.local)) + u8::from(has(remote.near, path.remote))
            };
            let best = paths.iter().map(near_ends).max();
            let mut route = SmallVec::<[Path; 8]>::new();
            for path in paths
                .into_iter()
                .filter(|path| Some(near_ends(path)) == best)
            {
                if route
                    .iter()
                    .all(|taken| taken.local != path.local && taken.remote != path.remote)
                {
                    route.push(path);
                }
            }
            route
        })
    }
}

/// The paths that may work, likeliest first.
///
/// A port with a neighbour on its own subnet is paired with neighbours only, since separate rails are often not routed
/// to each other. Ports in the same position go together, which is how rail-optimised fabrics are cabled.
fn candidates(local: &[Option<Address>], remote: &[Option<Address>]) -> Vec<Path> {
    let up = |rails: &[Option<Address>]| -> Vec<_> {
        (0..)
            .zip(rails)
            .filter_map(|(i, rail)| Some((i, (*rail)?)))
            .collect()
    };
    let (local, remote) = (up(local), up(remote));
    let alone = |port: &Address, others: &[(u8, Address)]| {
        others.iter().all(|(_, other)| !neighbours(port, other))
    };
    let mut paths = Vec::new();
    for (l, ours) in &local {
        for (r, theirs) in remote.iter().filter(|(_, theirs)| compatible(ours, theirs)) {
            if neighbours(ours, theirs) || alone(ours, &remote) && alone(theirs, &local) {
                paths.push((
                    ours.gid.is_link_local() && ours.lid.is_none(),
                    Path {
                        local: *l,
                        remote: *r,
                    },
                ));
            }
        }
    }
    // A RoCE port with only a link-local address is up but not set up: it serves only if there is nothing else.
    let any_routable = paths.iter().any(|(unconfigured, _)| !unconfigured);
    paths.retain(|(unconfigured, _)| !(any_routable && *unconfigured));
    paths.sort_by_key(|(_, path)| path.local != path.remote);
    paths.into_iter().map(|(_, path)| path).collect()
}

fn compatible(a: &Address, b: &Address) -> bool {
    let family = |address: &Address| {
        (
            address.gid.kind,
            address.gid.address.is_ipv4(),
            address.gid.is_link_local(),
        )
    };
    family(a) == family(b)
}

/// A GID carries no netmask, so this assumes the usual ones: /24 and /64.
fn neighbours(a: &Address, b: &Address) -> bool {
    let prefix = if a.gid.address.is_ipv4() { 15 } else { 8 };
    compatible(a, b) && a.gid.octets()[..prefix] == b.gid.octets()[..prefix]
}

#[cfg(test)]
mod tests {
    use super::{
        super::{pair::tests::address, ports::GidKind},
        *,
    };

    const ANY: Reach = Reach::ANY;

    fn rails(ips: &[&str]) -> Vec<Option<Address>> {
        ips.iter()
            .map(|&ip| (ip != "down").then(|| address(GidKind::RoceV2, ip)))
            .collect()
    }

    fn routes(local: &[&str], remote: &[&str]) -> Routes {
        let mut routes = Routes::default();
        routes.set_rails(rails(local), rails(remote));
        routes
    }

    fn route(routes: &mut Routes, local: Reach, remote: Reach) -> Vec<(u8, u8)> {
        routes
            .between(local, remote)
            .iter()
            .map(|path| (path.local, path.remote))
            .collect()
    }

    #[test]
    fn ports_pair_by_subnet_then_by_position() {
        let pairs = |local: &[&str], remote: &[&str]| route(&mut routes(local, remote), ANY, ANY);
        assert_eq!(
            pairs(&["10.0.1.1", "10.0.2.1"], &["10.0.2.2", "10.0.1.2"]),
            [(0, 1), (1, 0)]
        );
        assert_eq!(
            pairs(&["10.0.1.1", "10.0.2.1"], &["10.9.1.1", "10.9.2.1"]),
            [(0, 0), (1, 1)]
        );
        assert_eq!(
            pairs(&["10.0.1.1", "10.0.2.1"], &["down", "10.0.2.2"]),
            [(1, 1)]
        );
        assert_eq!(
            pairs(&["fe80::1", "10.0.2.1"], &["fe80::2", "10.0.2.2"]),
            [(1, 1)]
        );
        assert_eq!(pairs(&["fe80::1"], &["fe80::2"]), [(0, 0)]);
        assert_eq!(pairs(&["10.0.1.1"], &["2001:db8::1"]), []);
    }

    #[test]
    fn near_ports_serve_until_they_fail_or_refuse_the_memory() {
        let mut routes = routes(&["10.0.1.1", "10.0.1.2"], &["10.0.1.3", "10.0.1.4"]);
        let (first, second) = (Reach { near: 0b01, ..ANY }, Reach { near: 0b10, ..ANY });
        assert_eq!(route(&mut routes, first, second), [(0, 1)]);
        assert_eq!(
            route(
                &mut routes,
                Reach {
                    allowed: 0b10,
                    ..first
                },
                second
            ),
            [(1, 1)]
        );
        routes.failed(
            Path {
                local: 0,
                remote: 1,
            },
            Instant::now(),
        );
        assert_eq!(route(&mut routes, first, second), [(0, 0), (1, 1)]);
    }

    #[test]
    fn a_failed_path_rests_longer_each_time_until_it_works_or_its_port_changes() {
        let (mut routes, path) = (
            routes(&["10.0.1.1"], &["10.0.1.2"]),
            Path {
                local: 0,
                remote: 0,
            },
        );
        let mut now = Instant::now();
        let mut rest = |routes: &mut Routes| {
            routes.failed(path, now);
            routes.failed(path, now);
            let rested = (1..).find(|_| {
                now += Duration::from_secs(1);
                routes.wake(Some(now));
                !routes.between(ANY, ANY).is_empty()
            });
            rested.unwrap()
        };
        assert_eq!(
            [(); 8].map(|()| rest(&mut routes)),
            [1, 2, 4, 8, 16, 32, 64, 64]
        );
        routes.worked(path);
        assert_eq!(rest(&mut routes), 1);

        routes.failed(path, now);
        routes.set_rails(rails(&["10.0.1.1"]), rails(&["down"]));
        assert!(routes.is_degraded());
        routes.set_rails(rails(&["10.0.1.1"]), rails(&["10.0.1.2"]));
        assert_eq!(route(&mut routes, ANY, ANY), [(0, 0)]);
    }
}
