//! A registration that takes long holds up only the ops that need it.
#![allow(unsafe_code)]

use std::{fs::File, io::Read, os::fd::AsRawFd, time::Duration};

use actix_mesh_integration::{data::checksum, process::PATIENCE};
use actix_rdma::{ErrorKind, Region, Transport};
use rustix::mm::{MapFlags, ProtFlags, UserfaultfdFlags, mmap_anonymous, userfaultfd};
use tokio::time::timeout;

use super::guest::{FIRST, fetch, rig};

const LEN: usize = 8192;

/// Keeps the pages of a region from being made, and so from being pinned, until it is dropped.
struct Stall(File);

impl Stall {
    fn new() -> (Self, Region) {
        // From <linux/userfaultfd.h>.
        const UFFDIO_API: libc::Ioctl = 0xC018_AA3F;
        const UFFDIO_REGISTER: libc::Ioctl = 0xC020_AA00;
        const UFFD_API: u64 = 0xAA;
        const MODE_MISSING: u64 = 1;

        // SAFETY: the mapping is new and never unmapped, and each array has the layout that its
        // request takes.
        unsafe {
            let faults = File::from(userfaultfd(UserfaultfdFlags::CLOEXEC).unwrap());
            let fd = faults.as_raw_fd();
            let mut api = [UFFD_API, 0, 0];
            assert_eq!(libc::ioctl(fd, UFFDIO_API, api.as_mut_ptr()), 0);

            let rights = ProtFlags::READ | ProtFlags::WRITE;
            let start =
                mmap_anonymous(std::ptr::null_mut(), LEN, rights, MapFlags::PRIVATE).unwrap();
            let mut range = [start.addr() as u64, LEN as u64, MODE_MISSING, 0];
            assert_eq!(libc::ioctl(fd, UFFDIO_REGISTER, range.as_mut_ptr()), 0);

            (Self(faults), Region::from_raw(start.cast(), LEN, true, ()))
        }
    }

    /// Waits until some thread is stuck on the pages.
    async fn reached(&self) {
        let mut faults = self.0.try_clone().unwrap();
        let reading = tokio::task::spawn_blocking(move || faults.read_exact(&mut [0; 32]));
        reading.await.unwrap().unwrap();
    }
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn a_slow_registration_delays_no_other_memory_and_no_other_deadline() {
    let rig = rig(&[FIRST], &[Transport::Verbs]).await;
    let remote = rig.expose(LEN, 1, true).await;
    let expected = rig.remote_checksum(&remote).await;
    let read_into = |local: Region| rig.rdma.read(&remote, local);

    // The requester is stuck registering its own memory.
    let (stall, stalled) = Stall::new();
    let slow = read_into(stalled.clone()).timeout(PATIENCE * 4).start();
    stall.reached().await;

    let other = read_into(rig.local(LEN, 2)).start();
    let (local, _) = timeout(PATIENCE, other).await.unwrap().unwrap();
    assert_eq!(checksum(&local), expected);

    let behind = read_into(stalled)
        .timeout(Duration::from_millis(200))
        .start();
    let error = timeout(PATIENCE, behind).await.unwrap().unwrap_err().error;
    assert!(matches!(error.kind(), ErrorKind::Timeout(_)), "{error}");

    drop(stall);
    let (local, _) = slow.await.unwrap();
    assert_eq!(checksum(&local), expected);

    // The owner, which is now this proc, is stuck registering an exposure.
    let (stall, stalled) = Stall::new();
    let stalled = rig.rdma.expose(stalled).await.unwrap();
    let other = rig.rdma.expose(rig.local(LEN, 1)).await.unwrap();

    let slow = rig.owner.send(fetch(stalled.handle()));
    let meanwhile = async {
        stall.reached().await;
        let fetched = rig.owner.send(fetch(other.handle())).await.unwrap();
        assert_eq!(fetched, Ok((expected, Transport::Verbs)));
        drop(stall);
    };
    let (slow, ()) = tokio::join!(slow, meanwhile);

    let expected = checksum(stalled.region());
    assert_eq!(slow.unwrap(), Ok((expected, Transport::Verbs)));
}
