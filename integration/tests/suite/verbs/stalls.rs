//! A registration that takes long holds up only the ops that need it.
#![allow(unsafe_code)]

use std::{fs::File, io::Read, os::fd::AsRawFd, time::Duration};

use actix_mesh_integration::{
    data::{Kind, checksum},
    owner::Fetch,
    process::PATIENCE,
};
use actix_rdma::{ErrorKind, Region, Transport};
use rustix::mm::{MapFlags, ProtFlags, UserfaultfdFlags, mmap_anonymous, userfaultfd};
use tokio::time::timeout;

use super::guest::{FIRST, rig};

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
        // SAFETY: the mapping is new and never unmapped, and each array has the layout that its request takes.
        unsafe {
            let faults = File::from(userfaultfd(UserfaultfdFlags::CLOEXEC).unwrap());
            let rights = ProtFlags::READ | ProtFlags::WRITE;
            let start =
                mmap_anonymous(std::ptr::null_mut(), LEN, rights, MapFlags::PRIVATE).unwrap();
            assert_eq!(
                libc::ioctl(
                    faults.as_raw_fd(),
                    UFFDIO_API,
                    [UFFD_API, 0, 0].as_mut_ptr()
                ),
                0
            );
            let mut range = [start.addr() as u64, LEN as u64, MODE_MISSING, 0];
            assert_eq!(
                libc::ioctl(faults.as_raw_fd(), UFFDIO_REGISTER, range.as_mut_ptr()),
                0
            );
            (Self(faults), Region::from_raw(start.cast(), LEN, true, ()))
        }
    }

    /// Waits until some thread is stuck on the pages.
    async fn reached(&self) {
        let mut faults = self.0.try_clone().unwrap();
        tokio::task::spawn_blocking(move || faults.read_exact(&mut [0; 32]))
            .await
            .unwrap()
            .unwrap();
    }
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn a_slow_registration_delays_no_other_memory_and_no_other_deadline() {
    let rig = rig(&[FIRST], &[Transport::Verbs]).await;
    let remote = rig.expose(LEN, 1, true).await;
    let expected = rig.remote_checksum(&remote).await;

    let (stall, stalled) = Stall::new();
    let slow = rig
        .rdma
        .read(&remote, stalled.clone())
        .timeout(PATIENCE * 4)
        .start();
    stall.reached().await;
    let other = timeout(PATIENCE, rig.rdma.read(&remote, rig.local(LEN, 2)).start())
        .await
        .unwrap();
    assert_eq!(checksum(&other.unwrap().0), expected);
    let behind = rig
        .rdma
        .read(&remote, stalled)
        .timeout(Duration::from_millis(200))
        .start();
    let error = timeout(PATIENCE, behind).await.unwrap().unwrap_err().error;
    assert!(matches!(error.kind(), ErrorKind::Timeout(_)), "{error}");
    drop(stall);
    assert_eq!(checksum(&slow.await.unwrap().0), expected);

    let (stall, stalled) = Stall::new();
    let exposures = [
        rig.rdma.expose(stalled).await.unwrap(),
        rig.rdma.expose(rig.local(LEN, 1)).await.unwrap(),
    ];
    let fetch = &|index: usize| {
        rig.owner.send(Fetch {
            handle: exposures[index].handle(),
            kind: Kind::Foreign,
        })
    };
    let (slow, ()) = tokio::join!(fetch(0), async move {
        stall.reached().await;
        assert_eq!(fetch(1).await.unwrap(), Ok((expected, Transport::Verbs)));
        drop(stall);
    });
    assert_eq!(
        slow.unwrap(),
        Ok((checksum(exposures[0].region()), Transport::Verbs))
    );
}
