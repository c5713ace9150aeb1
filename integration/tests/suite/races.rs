//! Copies that race on the same bytes may mix, but each byte is one that some write stored there.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
};

use actix_mesh_integration::{
    data::{Kind, random},
    process::eventually,
    rig::builder,
};
use actix_rdma::{Rdma, Region, Transport};

/// Small enough for an op to be copied by its caller, and odd, so that every copy has a ragged end.
const LEN: usize = (256 << 10) + 37;
/// Short writes stay below this offset, so a mix above it comes from long copies that raced.
const SHORT_END: usize = 256;
/// How many reads of each kind must have seen such a mix.
const MIXES: usize = 20;
/// The bits of a byte that tell which write stored it.
const TAG: u8 = 7;

/// The bytes of the writes with this tag. Their other bits depend only on the place, so a byte that
/// was invented or misplaced shows.
fn tagged(tag: u8) -> Vec<u8> {
    let places = random(LEN, 1).into_iter();
    places.map(|place| (place & !TAG) | tag).collect()
}

/// Checks that each byte is some write's, and tells whether long copies were mixed.
fn check_and_find_mix(read: &[u8], untagged: &[u8]) -> bool {
    let mut pairs = read.iter().zip(untagged);
    let stray = pairs.position(|(byte, place)| byte & !TAG != *place);
    assert_eq!(stray, None, "no write stored this byte");

    let long = &read[SHORT_END..];
    long.iter().any(|byte| byte & TAG != long[0] & TAG)
}

/// Stops the writers when it is dropped, so that a failed check doesn't leave them running.
struct StopOnDrop(Arc<AtomicBool>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// Writes `target` again and again, each writer in another of `Region`'s ways.
fn keep_writing(writer: u8, target: &Region, is_stopped: &AtomicBool) {
    // It takes turns with two tags, so that a copy that is cut short shows even on one core.
    let contents = [tagged(2 * writer + 1), tagged(2 * writer + 2)];
    let sources = contents.clone().map(Region::from);

    while !is_stopped.load(Relaxed) {
        for (bytes, source) in contents.iter().zip(&sources) {
            match writer {
                0 => target.write_at(0, bytes).unwrap(),
                1 => target.copy_from(source).unwrap(),
                _ => target.stream_from(source).unwrap(),
            }

            let start = fastrand::usize(..SHORT_END);
            let end = fastrand::usize(start..SHORT_END);
            target.write_at(start, &bytes[start..end]).unwrap();
        }
    }
}

/// Three threads write a region, while this one reads it directly, and reads and writes it by ops.
async fn race(transport: Transport, kind: Kind) {
    let described = builder(Rdma::default().transports([transport]));
    let proc = described.start().await.unwrap();
    let rdma = Rdma::of(&proc).unwrap();

    let untagged = tagged(0);
    let shared = kind.make(&rdma, LEN, 0);
    shared.write_at(0, &untagged).unwrap();
    let exposure = rdma.expose_writable(&shared).await.unwrap();
    let handle = exposure.handle();

    let stop = StopOnDrop(Default::default());
    let writers = [0, 1, 2].map(|writer| {
        let is_stopped = stop.0.clone();
        let target = shared.clone();
        thread::spawn(move || keep_writing(writer, &target, &is_stopped))
    });

    let source = Region::from(tagged(TAG));
    let local = kind.make(&rdma, LEN, 0);
    let mut mixed_by_op = 0;
    let mut mixed_directly = 0;
    eventually("copies raced", async || {
        rdma.read(&handle, local.clone()).await.unwrap();
        let directly = shared.to_vec().unwrap();
        rdma.write(&handle, source.clone()).await.unwrap();

        let by_op = local.to_vec().unwrap();
        mixed_by_op += usize::from(check_and_find_mix(&by_op, &untagged));
        mixed_directly += usize::from(check_and_find_mix(&directly, &untagged));
        mixed_by_op >= MIXES && mixed_directly >= MIXES
    })
    .await;

    drop(stop);
    for writer in writers {
        writer.join().unwrap();
    }
    proc.stop().await;
}

#[actix::test]
async fn racing_threads_and_loopback_ops_see_only_stored_bytes() {
    race(Transport::Loopback, Kind::Foreign).await;
}

#[actix::test]
async fn racing_threads_and_shm_ops_see_only_stored_bytes() {
    race(Transport::Shm, Kind::Allocated).await;
}
