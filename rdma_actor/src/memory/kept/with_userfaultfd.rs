//! Changes real pages under a stand-in for a registration. The Python guest test has real ones.
//!
//! Docker forbids userfaultfd, so these run only with `--ignored with_userfaultfd`.
#![allow(unsafe_code)]

use std::{
    ffi::c_void,
    fs,
    ptr::null_mut,
    sync::{Weak, mpsc},
    time::Duration,
};

use parking_lot::{RwLock, RwLockReadGuard};
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

use super::{
    monitor::{LOG_LEN, PATIENCE},
    userfaultfd::Userfaultfd,
    *,
};
use crate::memory::sealed_file;

const LEN: usize = 1 << 18;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A test that may end everybody's registrations takes it for itself.
static TABLE_IN_USE: RwLock<()> = RwLock::new(());

fn share_table() -> RwLockReadGuard<'static, ()> {
    can_watch_pages().expect("these tests need userfaultfd, which seccomp may forbid");
    TABLE_IN_USE.read()
}

#[derive(Default)]
struct Registration {
    /// Disconnects when this ends.
    on_end: Mutex<Option<mpsc::Sender<()>>>,
}

/// What a transport does for an op.
fn op(region: &Region) -> Weak<Registration> {
    revalidate([region]);
    Arc::downgrade(&region.watched_attachment())
}

/// A mapping between two inaccessible ones, so that it merges with no other.
struct Pages(*mut c_void);

impl Pages {
    fn new(flags: MapFlags) -> Self {
        // SAFETY: the kernel picks the address.
        let all = unsafe {
            mm::mmap_anonymous(null_mut(), 3 * LEN, ProtFlags::empty(), MapFlags::PRIVATE)
        };
        let pages = Self(all.unwrap().wrapping_byte_add(LEN));
        pages.map_anew(flags);
        pages
    }

    fn map_anew(&self, flags: MapFlags) {
        // SAFETY: the addresses are this test's, and nothing refers to them.
        unsafe { mm::mmap_anonymous(self.0, LEN, READ_WRITE, flags | MapFlags::FIXED) }.unwrap();
    }

    fn advise(&self, offset: usize, advice: Advice) {
        // SAFETY: as above.
        unsafe { mm::madvise(self.0.byte_add(offset), 1, advice) }.unwrap();
    }

    fn region(&self, range: Range<usize>) -> Region {
        region_at(self.0.wrapping_byte_add(range.start), range.len())
    }

    fn is_kept(&self) -> bool {
        let first = op(&self.region(0..LEN));
        op(&self.region(0..LEN)).ptr_eq(&first)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: as above.
        unsafe { mm::munmap(self.0.byte_sub(LEN), 3 * LEN) }.unwrap();
    }
}

fn region_at(start: *mut c_void, len: usize) -> Region {
    // SAFETY: no test touches a region's bytes.
    unsafe { Region::from_raw(start.cast(), len, true, ()) }.keeping_registrations()
}

#[test]
#[ignore = "needs userfaultfd"]
fn a_registration_is_kept_until_its_pages_change() {
    let _shared = share_table();
    let changes: [fn(&Pages); 4] = [
        |pages| pages.map_anew(MapFlags::PRIVATE),
        |pages| pages.advise(LEN / 2, Advice::LinuxDontNeed),
        |pages| pages.advise(0, Advice::LinuxFree),
        // SAFETY: the pages move to the test's own addresses, and the old ones stay mapped.
        |pages| unsafe {
            let flags = MremapFlags::MAYMOVE | MremapFlags::DONTUNMAP;
            mm::mremap_fixed(pages.0, LEN, LEN, flags, pages.0.byte_add(LEN)).unwrap();
        },
    ];

    for change in changes {
        for is_held in [false, true] {
            let pages = Pages::new(MapFlags::PRIVATE);
            let held = is_held.then(|| pages.region(8..LEN));
            let next_op = || op(&held.clone().unwrap_or_else(|| pages.region(8..LEN)));

            let mut last = next_op();
            assert!(next_op().ptr_eq(&last));

            for _ in 0..3 {
                change(&pages);
                let next = next_op();
                assert!(!next.ptr_eq(&last));
                last = next;
            }
        }
    }
}

#[test]
#[ignore = "needs userfaultfd"]
fn a_change_spares_the_rest_of_the_mapping_which_stays_whole() {
    let _shared = share_table();
    let pages = Pages::new(MapFlags::PRIVATE);
    let first = op(&pages.region(100..200));

    pages.advise(LEN / 2, Advice::LinuxDontNeed);
    assert!(op(&pages.region(100..200)).ptr_eq(&first));
    assert!(!op(&pages.region(100..201)).ptr_eq(&first));

    let range = pages.0.addr()..pages.0.addr() + LEN;
    assert_eq!(maps::around(&range).unwrap().len(), 1);
}

#[test]
#[ignore = "needs userfaultfd"]
fn unmapping_ends_a_registration_with_no_further_op() {
    let _shared = share_table();
    let pages = Pages::new(MapFlags::PRIVATE);
    let (sender, ended) = mpsc::channel();
    let registration = op(&pages.region(0..LEN)).upgrade().unwrap();
    *registration.on_end.lock() = Some(sender);
    drop(registration);

    drop(pages);
    let answer = ended.recv_timeout(IDLE_LIMIT - Duration::from_secs(10));
    assert_eq!(answer, Err(mpsc::RecvTimeoutError::Disconnected));
}

#[test]
#[ignore = "needs userfaultfd"]
fn memory_that_could_change_unseen_keeps_nothing() {
    let _shared = share_table();
    assert!(!Pages::new(MapFlags::SHARED).is_kept());

    for flags in [MapFlags::SHARED, MapFlags::PRIVATE] {
        let pages = Pages::new(MapFlags::PRIVATE);
        let file = sealed_file("test", LEN).unwrap();
        // SAFETY: the addresses are this test's. The file takes the place of their second half.
        unsafe {
            let middle = pages.0.byte_add(LEN / 2);
            mm::mmap(
                middle,
                LEN / 2,
                READ_WRITE,
                flags | MapFlags::FIXED,
                file,
                0,
            )
            .unwrap();
        }
        assert!(!pages.is_kept());

        let held = pages.region(0..LEN);
        assert!(op(&held).ptr_eq(&op(&held)));
    }

    // The other userfaultfd is closed first, since nothing reads it.
    let pages = Pages::new(MapFlags::PRIVATE);
    let other = Userfaultfd::open().unwrap();
    let range = pages.0.addr()..pages.0.addr() + LEN;
    other.register(&range).unwrap();
    assert!(!pages.is_kept());
}

#[test]
#[ignore = "needs userfaultfd"]
fn addresses_that_another_thread_is_still_unmapping_bring_nothing_old() {
    let _alone = TABLE_IN_USE.write();
    let map_use_and_unmap = || {
        for _ in 0..500 {
            // SAFETY: the kernel picks the address.
            let start =
                unsafe { mm::mmap_anonymous(null_mut(), LEN, READ_WRITE, MapFlags::PRIVATE) };
            let start = start.unwrap();

            let region = region_at(start, LEN);
            let registration = op(&region).upgrade().unwrap();
            let earlier_user = registration.on_end.lock().replace(mpsc::channel().0);
            assert!(earlier_user.is_none());

            // SAFETY: it is this thread's.
            unsafe { mm::munmap(start, LEN) }.unwrap();
        }
    };

    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(map_use_and_unmap);
        }
    });
}

#[test]
#[ignore = "needs userfaultfd"]
fn unmapping_waits_for_no_lock_and_events_that_overflow_the_log_are_not_lost() {
    let _alone = TABLE_IN_USE.write();
    let noisy = Pages::new(MapFlags::PRIVATE);
    let quiet = Pages::new(MapFlags::PRIVATE);
    op(&noisy.region(0..LEN));
    let first = op(&quiet.region(0..LEN));

    let watcher = Watcher::get().unwrap();
    let table = watcher.table.lock();
    for _ in 0..LOG_LEN {
        noisy.advise(0, Advice::LinuxDontNeed);
    }
    quiet.map_anew(MapFlags::PRIVATE);
    drop(table);
    assert!(!op(&quiet.region(0..LEN)).ptr_eq(&first));

    // Nothing would be kept for a while, in other tests too.
    watcher.with_table(|table| table.expire(Instant::now() + IDLE_LIMIT));
}

#[test]
#[ignore = "needs userfaultfd"]
fn an_event_that_stays_pending_is_waited_for_only_once() {
    let _alone = TABLE_IN_USE.write();
    let monitor: &Monitor = Box::leak(Box::new(Monitor::new().unwrap()));
    let pages = Pages::new(MapFlags::PRIVATE);
    let start = pages.0.expose_provenance();
    monitor.watch(&(start..start + LEN)).unwrap();

    // SAFETY: the addresses are this test's, and nothing refers to them.
    let dropping = thread::spawn(move || unsafe {
        mm::madvise(start as *mut c_void, LEN, Advice::LinuxDontNeed).unwrap();
    });
    while monitor.catch_up() {}

    let began = Instant::now();
    let is_still_behind = (0..20).all(|_| !monitor.catch_up());
    let waited = began.elapsed();

    monitor.start(thread::current()).unwrap();
    dropping.join().unwrap();
    assert!(is_still_behind && waited < 20 * PATIENCE);
    while !monitor.catch_up() {}
}

#[test]
#[ignore = "needs userfaultfd"]
fn no_signal_handler_runs_on_the_thread_that_reads_events() {
    let _shared = share_table();
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    let status = tasks
        .filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok())
        .find(|status| status.starts_with("Name:\trdma-pages\n"))
        .unwrap();

    let mask = status
        .lines()
        .find_map(|line| line.strip_prefix("SigBlk:\t"));
    let mask = u64::from_str_radix(mask.unwrap(), 16).unwrap();
    for signal in [libc::SIGTERM, libc::SIGPROF, libc::SIGRTMAX()] {
        assert_eq!(mask >> (signal - 1) & 1, 1, "signal {signal}");
    }
}

#[test]
#[ignore = "needs userfaultfd"]
fn a_fork_gets_none_of_its_parents_registrations_and_ends_none() {
    let _shared = share_table();
    let pages = Pages::new(MapFlags::PRIVATE);
    let parents = op(&pages.region(0..LEN));

    // SAFETY: the child takes no lock but the allocator's, and ends here.
    let status = unsafe {
        let child = libc::fork();
        if child == 0 {
            let region = pages.region(0..LEN);
            revalidate([&region]);
            let childs = Arc::downgrade(&region.attachment());
            pages.map_anew(MapFlags::PRIVATE);
            libc::_exit(i32::from(parents.ptr_eq(&childs)));
        }

        let mut status = -1;
        libc::waitpid(child, &mut status, 0);
        status
    };
    assert_eq!(status, 0);
    assert!(op(&pages.region(0..LEN)).ptr_eq(&parents));
}
