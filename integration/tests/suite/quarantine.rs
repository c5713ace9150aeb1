//! Memory that a stalled writer may still reach is quarantined: it is revoked, but not reused.
//!
//! A writer on `shm` holds its lease for only one copy, so a signal from outside would rarely catch
//! it there. This one stops itself: its source is unreadable, and the handler of the fault suspends
//! the process in the middle of the copy.
#![allow(unsafe_code)]

use std::{
    sync::atomic::{AtomicPtr, Ordering::SeqCst},
    time::Duration,
};

use actix::prelude::*;
use actix_mesh::{BoxError, Place, Proc, Spawnable, remote};
use actix_mesh_integration::{
    process::{PATIENCE, Process, eventually},
    rig::{builder, spawn_proc},
};
use actix_rdma::{Buffer, Error, ErrorKind, Handle, Rdma, RdmaClient, Transport};
use futures_util::{FutureExt, future::LocalBoxFuture};
use serde::{Deserialize, Serialize};

/// Long enough for `alloc` to give whole pages, and short enough to be written in one piece.
const LEN: usize = 64 << 10;

/// The writer's source, for the signal handler.
static SOURCE: AtomicPtr<libc::c_void> = AtomicPtr::new(std::ptr::null_mut());

extern "C" fn suspend_and_then_allow_reads(_signal: libc::c_int) {
    // SAFETY: both are bare system calls, and the source is alive, since it is being copied.
    unsafe {
        libc::raise(libc::SIGSTOP);
        libc::mprotect(SOURCE.load(SeqCst), LEN, libc::PROT_READ | libc::PROT_WRITE);
    }
}

/// Makes this process suspend itself when it first reads `source`.
fn suspend_at_first_read(source: &mut Buffer) {
    let start = source.as_mut_ptr().cast();
    SOURCE.store(start, SeqCst);

    // SAFETY: zeros are a valid `sigaction`. The pages are all the buffer's, and whoever touches
    // them goes on once the handler has made them accessible again.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = suspend_and_then_allow_reads as *const () as usize;
        action.sa_flags = libc::SA_RESETHAND;
        let installed = libc::sigaction(libc::SIGSEGV, &action, std::ptr::null_mut());
        assert_eq!(installed, 0);

        assert_eq!(libc::mprotect(start, LEN, libc::PROT_NONE), 0);
    }
}

struct Writer(RdmaClient);

impl Actor for Writer {
    type Context = Context<Self>;
}

impl Spawnable for Writer {
    type Args = ();

    async fn build((): (), place: Place) -> Result<Self, BoxError> {
        Ok(Self(Rdma::of(place.proc())?))
    }
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "u32")]
struct ProcessId;

impl Handler<ProcessId> for Writer {
    type Result = u32;

    fn handle(&mut self, _: ProcessId, _: &mut Context<Self>) -> u32 {
        std::process::id()
    }
}

/// Writes ones to the handle, and suspends the process halfway.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<(), Error>")]
struct WriteAndStall(Handle);

impl Handler<WriteAndStall> for Writer {
    type Result = ResponseFuture<Result<(), Error>>;

    fn handle(&mut self, message: WriteAndStall, _: &mut Context<Self>) -> Self::Result {
        let mut source = self.0.alloc(LEN).unwrap();
        source.fill(1);
        suspend_at_first_read(&mut source);

        let writing = self.0.write(&message.0, source).start();
        Box::pin(async {
            writing.await?;
            Ok(())
        })
    }
}

remote!(Writer: ProcessId, WriteAndStall);

fn is_suspended(process: Process) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", process.0));
    stat.is_ok_and(|stat| stat.contains(") T "))
}

/// An owner whose revocation has just ended as `Quarantined`.
struct Quarantine {
    proc: Proc,
    rdma: RdmaClient,
    /// Where the quarantined memory is. Only the engine still holds it.
    address: usize,
    /// Allocated during the quarantine, with the same length.
    successor: Buffer,
    /// Suspended, with its lease.
    writer: Process,
    /// Whether the stalled write went on to succeed.
    write_succeeds: LocalBoxFuture<'static, bool>,
}

impl Quarantine {
    async fn force() -> Self {
        let described = builder(Rdma::default().transports([Transport::Shm]))
            .actor::<Writer>()
            .liveness(PATIENCE);
        let proc = described.start().await.unwrap();
        let rdma = Rdma::of(&proc).unwrap();

        let procs = spawn_proc(&proc, &[]).await;
        let actor = procs.spawn::<Writer>("writer", &()).at_rank(0).await;
        let actor = actor.unwrap();
        let writer = Process(actor.send(ProcessId).await.unwrap());

        let target = rdma.alloc(LEN).unwrap();
        let address = target.as_ptr().addr();
        let exposure = rdma.expose_writable(target).await.unwrap();
        let writing = actor.send(WriteAndStall(exposure.handle()));
        eventually("the writer stalled", async || is_suspended(writer)).await;

        let revoked = exposure.revoke_within(Duration::from_millis(100)).await;
        assert_eq!(revoked.unwrap_err().kind(), &ErrorKind::Quarantined);

        let stats = rdma.stats();
        assert_eq!((stats.exposures, stats.allocated), (1, LEN));
        let successor = rdma.alloc(LEN).unwrap();
        assert!(successor.as_ptr().addr().abs_diff(address) >= LEN);

        Self {
            proc,
            rdma,
            address,
            successor,
            writer,
            write_succeeds: writing.map(|reply| reply == Ok(Ok(()))).boxed_local(),
        }
    }

    async fn expect_release(self) {
        eventually("the memory was released", async || {
            let stats = self.rdma.stats();
            stats.exposures == 0 && stats.allocated == self.successor.len()
        })
        .await;
        assert!(self.successor.iter().all(|byte| *byte == 0));

        // So it was only the quarantine that kept the successor from getting this memory.
        let reused = self.rdma.alloc(LEN).unwrap();
        assert_eq!(reused.as_ptr().addr(), self.address);
        assert!(reused.iter().all(|byte| *byte == 0));

        self.proc.stop().await;
    }
}

#[actix::test]
async fn a_quarantine_ends_when_the_writer_resumes() {
    let mut quarantine = Quarantine::force().await;

    quarantine.writer.resume();
    // The write lands after the revocation, which is why the memory had to be kept.
    assert!((&mut quarantine.write_succeeds).await);

    quarantine.expect_release().await;
}

#[actix::test]
async fn a_quarantine_ends_when_the_writer_is_killed() {
    let mut quarantine = Quarantine::force().await;

    quarantine.writer.kill();
    assert!(!(&mut quarantine.write_succeeds).await);

    quarantine.expect_release().await;
}
