//! Out of descriptors or addresses, a proc gives errors, stays idle, and works again once there is
//! room.

use std::{fs::File, time::Duration};

use actix_mesh::{Proc, ProcBuilder};
use actix_mesh_integration::{
    data::{Kind, checksum, random},
    owner::{Echo, Expose, Owner},
    process::{PATIENCE, Process},
    rig::{Rig, Setup, builder},
};
use actix_rdma::{ErrorKind, Rdma, Transport};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use crate::alone::passed_alone;

const BRIEFLY: Duration = Duration::from_millis(100);
const NO_DESCRIPTORS: &str = "Too many open files";

/// Lowers a process's limit until it is dropped.
struct Limit {
    process: Option<Pid>,
    resource: Resource,
    before: Rlimit,
}

impl Limit {
    fn set(process: Process, resource: Resource, most: usize) -> Self {
        let process = Pid::from_raw(process.0 as i32);
        let lowered = Rlimit {
            current: Some(most as u64),
            ..getrlimit(resource)
        };

        Self {
            process,
            resource,
            before: prlimit(process, resource, lowered).unwrap(),
        }
    }

    fn spare_addresses(bytes: usize) -> Self {
        Self::set(
            Process::current(),
            Resource::As,
            Process::current().memory("VmSize") + bytes,
        )
    }

    /// For an idle process. The limit is on a descriptor's number, and the lowest free one is
    /// taken.
    fn spare_descriptors(process: Process, count: usize) -> Self {
        let is_free = |number: &usize| {
            std::fs::read_link(format!("/proc/{}/fd/{number}", process.0)).is_err()
        };
        Self::set(
            process,
            Resource::Nofile,
            (0..).filter(is_free).nth(count).unwrap(),
        )
    }
}

impl Drop for Limit {
    fn drop(&mut self) {
        let _ = prlimit(self.process, self.resource, self.before);
    }
}

/// Takes all of this process's descriptors but `spare`. The limit stays high enough for the procs
/// that it spawns.
fn hog_descriptors(spare: usize) -> (Vec<File>, Limit) {
    let limit = Limit::set(Process::current(), Resource::Nofile, 512);
    let mut files: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    files.truncate(files.len() - spare);
    (files, limit)
}

/// Tries with no descriptor to spare, then with one, and so on, so that each step on the way is the
/// one that fails.
async fn with_ever_more_descriptors<T, E: ToString>(
    mut attempt: impl AsyncFnMut() -> Result<T, E>,
) -> T {
    for spare in 0..100 {
        let _hogs = hog_descriptors(spare);
        match attempt().await.map_err(|error| error.to_string()) {
            Ok(done) => return done,
            Err(error) => assert!(
                error.contains(NO_DESCRIPTORS),
                "with {spare} to spare: {error}"
            ),
        }
    }
    panic!("it never worked");
}

fn described(transports: &[Transport]) -> ProcBuilder {
    builder(Rdma::default().transports(transports.iter().copied()))
        .secret("exhausted")
        .liveness(PATIENCE)
}

async fn rig_with(transports: &[Transport]) -> Rig {
    Rig::start_with(
        Setup::new(transports[0], Kind::Allocated),
        described(transports),
    )
    .await
}

#[actix::test]
async fn starting_spawning_and_allocating_fail_cleanly_without_descriptors() {
    if passed_alone() {
        return;
    }

    let described = described(&[Transport::Shm, Transport::Tcp]).enter();
    let proc = with_ever_more_descriptors(async || described.clone().start().await).await;
    let rdma = Rdma::of(&proc).unwrap();
    let procs = with_ever_more_descriptors(async || proc.spawn([("procs", 1)]).await).await;
    let child = procs.spawn::<Owner>("owner", &()).at_rank(0).await.unwrap();
    with_ever_more_descriptors(async || proc.connect(child.id().proc().address()).await).await;
    let allocate = async || {
        rdma.alloc(8)
            .inspect_err(|error| assert!(matches!(error.kind(), ErrorKind::Exhausted(_))))
    };
    with_ever_more_descriptors(allocate).await;
    assert_eq!(
        (child.send(Echo { payload: 7 }).await, proc.stats().children),
        (Ok(7), 1)
    );
}

#[actix::test]
async fn a_reader_without_descriptors_is_told_so_and_recovers() {
    if passed_alone() {
        return;
    }

    let rig = rig_with(&[Transport::Shm, Transport::Tcp]).await;
    let remote = rig.expose(5000, 1, false).await;
    let local = rig.local(5000, 2);
    let before = Process::current().cpu_time();
    let hogs = hog_descriptors(0);
    let error = rig
        .rdma
        .read(&remote, local.clone())
        .timeout(PATIENCE)
        .await
        .unwrap_err()
        .error;
    drop(hogs);
    let spent = Process::current().cpu_time().saturating_sub(before);
    assert!(
        spent < Duration::from_secs(1),
        "five seconds of retries took {spent:?} of a processor"
    );

    let is_explained = |reasons: &str| reasons.matches(NO_DESCRIPTORS).count() == 2;
    assert!(
        matches!(error.kind(), ErrorKind::NoTransport(reasons) if is_explained(reasons)),
        "{error}"
    );

    let (local, done) = rig.rdma.read(&remote, local).start().await.unwrap();
    assert_eq!(
        (local.to_vec().unwrap(), done.transport()),
        (random(5000, 1), Transport::Shm)
    );
}

#[actix::test]
async fn a_connection_that_ran_out_of_descriptors_at_any_step_is_made_later() {
    if passed_alone() {
        return;
    }

    let rig = rig_with(&[Transport::Shm, Transport::Tcp]).await;
    let (owner, _) = rig.inspect().await;
    for (transport, most) in [(Transport::Shm, 3), (Transport::Tcp, 1)] {
        for (spare, at_owner) in (0..most).flat_map(|spare| [(spare, false), (spare, true)]) {
            // Foreign memory needs the owner's pidfd too.
            for kind in [Kind::Allocated, Kind::Foreign] {
                let expose = Expose {
                    kind,
                    sizes: vec![5000],
                    seed: 1,
                    writable: false,
                };
                let remote = rig.owner.send(expose).await.unwrap().remove(0);
                let reader = described(&[transport]).start().await.unwrap();
                reader
                    .lookup::<Owner>(remote.owner(), "owner")
                    .await
                    .unwrap();
                let rdma = Rdma::of(&reader).unwrap();
                let local = rig.local(5000, 2);

                let scarcity = if at_owner {
                    (Vec::new(), Limit::spare_descriptors(owner, spare))
                } else {
                    hog_descriptors(spare)
                };
                let tried = rdma.read(&remote, local).timeout(BRIEFLY / 2).await;
                drop(scarcity);
                if let Err(failed) = tried {
                    assert!(
                        matches!(failed.error.kind(), ErrorKind::Timeout(_)),
                        "{failed}"
                    );
                }

                let local = rdma.read(&remote, rig.local(5000, 2)).await.unwrap();
                assert_eq!(local.to_vec().unwrap(), random(5000, 1));
                reader.stop().await;
            }
        }
    }
}

#[actix::test]
async fn a_listener_without_descriptors_idles_and_then_lets_callers_in() {
    let rig = rig_with(&[Transport::Tcp]).await;
    let (owner, _) = rig.inspect().await;
    let id = rig.owner.id().proc();
    let newcomer = Proc::builder().secret("exhausted").start().await.unwrap();

    let before = owner.cpu_time();
    let none = Limit::spare_descriptors(owner, 0);
    let mut connecting = std::pin::pin!(newcomer.connect(id.address()));
    assert!(
        tokio::time::timeout(10 * BRIEFLY, &mut connecting)
            .await
            .is_err()
    );
    assert_eq!(rig.owner.send(Echo { payload: 7 }).await, Ok(7));

    let spent = owner.cpu_time().saturating_sub(before);
    assert!(
        spent < 2 * BRIEFLY,
        "a second of waiting took {spent:?} of a processor"
    );
    drop(none);
    assert_eq!(connecting.await.unwrap(), id);
}

#[actix::test]
async fn without_addresses_allocation_fails_and_reads_take_another_path() {
    if passed_alone() {
        return;
    }

    let rig = rig_with(&[Transport::Shm, Transport::Tcp]).await;
    let remote = rig.expose(5000, 1, false).await;
    let local = Kind::Foreign.make(&rig.rdma, 5000, 2);
    let read = async || {
        let (local, done) = rig.rdma.read(&remote, local.clone()).start().await.unwrap();
        assert_eq!(checksum(&local), crc32fast::hash(&random(5000, 1)));
        done.transport()
    };

    let scarcity = Limit::spare_addresses(48 << 20);
    let error = rig.rdma.alloc(60 << 20).unwrap_err();
    assert!(
        matches!(error.kind(), ErrorKind::Exhausted(reason) if reason.contains("ulimit -v")),
        "{error}"
    );
    assert_eq!(read().await, Transport::Tcp);

    drop(scarcity);

    assert_eq!(read().await, Transport::Shm);
    assert!(rig.rdma.alloc(60 << 20).is_ok());
}

#[actix::test]
async fn without_addresses_a_proc_does_not_start() {
    if passed_alone() {
        return;
    }

    let scarcity = Limit::spare_addresses(60 << 20);
    let error = described(&[Transport::Shm]).start().await.unwrap_err();
    assert!(error.to_string().contains("ulimit -n and -v"), "{error}");

    drop(scarcity);
    described(&[Transport::Shm]).start().await.unwrap();
}

#[actix::test]
async fn allocation_uses_the_addresses_that_there_are() {
    if passed_alone() {
        return;
    }

    let proc = described(&[Transport::Shm]).start().await.unwrap();
    let rdma = Rdma::of(&proc).unwrap();
    let _scarcity = Limit::spare_addresses(1000 << 20);
    // Nothing touches them, so they take no memory.
    let buffers: Vec<_> = std::iter::from_fn(|| rdma.alloc(16 << 20).ok()).collect();
    assert!(
        (900..1000).contains(&(buffers.len() * 16)),
        "{} MiB",
        buffers.len() * 16
    );
}
