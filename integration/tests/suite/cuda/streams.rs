//! Ops come after the user's own work on the GPU, and leave the user's threads and graphs alone.

use std::{ptr::null_mut, sync::Arc, time::Duration};

use actix_mesh_integration::{
    data::{Kind, random},
    owner::Fetch,
};
use actix_rdma::{
    ErrorKind, Region, Transport,
    cuda::{CudaError, DeviceBuffer, Stream},
};
use cudarc::driver::{CudaContext, CudaStream, result, sys};

use super::{cuda_error, rig, stand_in};
use crate::conformance::read_all;

const LEN: usize = 5000;

/// Queues a change of all of `address`'s bytes, as a kernel would. The stand-in makes it only once
/// it is waited for.
fn queue_fill(address: *mut u8, seed: u64, stream: &CudaStream) {
    // SAFETY: the tests pass `LEN` bytes of CUDA's memory.
    unsafe { result::memcpy_htod_async(address as u64, &random(LEN, seed), stream.cu_stream()) }
        .unwrap();
}

/// A stream that is never destroyed.
fn side_stream() -> (Arc<CudaStream>, Stream) {
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    std::mem::forget(stream.clone());
    // SAFETY: it has been leaked.
    let named = unsafe { Stream::from_raw(stream.cu_stream().addr()) };
    (stream, named)
}

fn hash(seed: u64) -> u32 {
    crc32fast::hash(&random(LEN, seed))
}

#[actix::test]
async fn ops_wait_for_the_producing_stream() {
    let Some(driver) = stand_in("") else { return };

    let rig = rig(Transport::Shm, Kind::Cuda(0), Kind::Allocated).await;
    let remote = rig.expose(LEN, 0, true).await;
    let (side, named) = side_stream();
    // SAFETY: the context is current, and the memory is never freed.
    let pinned =
        unsafe { Region::from_raw(result::malloc_host(LEN, 0).unwrap().cast(), LEN, true, ()) };
    for local in [rig.local(LEN, 0), pinned] {
        for (stream, name) in [
            (side.context().default_stream(), Stream::DEFAULT),
            (side.clone(), named),
        ] {
            local.set_stream(name);
            queue_fill(local.as_ptr(), 1, &stream);
            rig.rdma.write(&remote, local.clone()).await.unwrap();
            assert_eq!(rig.remote_checksum(&remote).await, hash(1));

            // Earlier work must not overwrite what is read.
            queue_fill(local.as_ptr(), 2, &stream);
            rig.rdma.read(&remote, local.clone()).await.unwrap();
            assert!(local.to_vec().unwrap() == random(LEN, 1));

            queue_fill(local.as_ptr(), 3, &stream);
            assert!(local.to_vec().unwrap() == random(LEN, 3));
        }
    }
    assert_eq!(driver.count("events"), 0);
}

#[actix::test]
async fn expose_and_commit_wait_for_the_producing_stream() {
    let Some(_) = stand_in("") else { return };

    let rig = rig(Transport::Tcp, Kind::Cuda(0), Kind::Foreign).await;
    let buffer = DeviceBuffer::zeroed(0, LEN).unwrap();
    let (stream, named) = side_stream();
    buffer.set_stream(named);
    queue_fill(buffer.device_ptr() as _, 1, &stream);
    let mut weights = rig.rdma.expose(buffer).await.unwrap();
    let handle = weights.handle();
    let fetch = async || {
        let fetch = Fetch {
            handle: handle.clone(),
            kind: Kind::Foreign,
        };
        let (checksum, _) = rig.owner.send(fetch).await.unwrap().unwrap();
        checksum
    };
    assert_eq!(fetch().await, hash(1));

    let next = weights.update().await;
    queue_fill(next.device_ptr() as _, 2, &stream);
    assert_eq!((next.commit(), fetch().await), (Ok(1), hash(2)));
}

#[actix::test]
async fn a_stalled_stream_fails_only_its_own_ops_and_by_their_deadline() {
    let Some(driver) = stand_in("") else { return };

    let rig = rig(Transport::Tcp, Kind::Cuda(0), Kind::Foreign).await;
    let remote = rig.expose(LEN, 1, true).await;
    let local = rig.local(LEN, 2);
    let (stream, named) = side_stream();
    local.set_stream(named);
    driver.hold(stream.cu_stream().addr(), true);
    queue_fill(local.as_ptr(), 3, &stream);

    let patient = rig.rdma.write(&remote, local.clone()).start();
    let limit = Duration::from_millis(20);
    let failed = rig
        .rdma
        .read(&remote, local)
        .timeout(limit)
        .await
        .unwrap_err();
    assert_eq!(failed.error.kind(), &ErrorKind::Timeout(limit));
    assert!(read_all(&rig, &remote, 4).await == random(LEN, 1));

    driver.hold(stream.cu_stream().addr(), false);
    patient.await.unwrap();
    assert_eq!(rig.remote_checksum(&remote).await, hash(3));
}

#[actix::test]
async fn a_graph_capture_survives_and_the_threads_context_stays() {
    let Some(_) = stand_in("") else { return };

    let rig = rig(Transport::Shm, Kind::Cuda(1), Kind::Cuda(0)).await;
    let (stream, named) = side_stream();
    stream
        .begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)
        .unwrap();

    // This allocates, pins, maps, copies, waits and frees, here and on the engine's threads.
    let remote = rig.expose(3 << 20, 1, false).await;
    assert!(read_all(&rig, &remote, 0).await == random(3 << 20, 1));
    let mut exposure = rig.rdma.expose(rig.local(LEN, 2)).await.unwrap();
    let fetch = Fetch {
        handle: exposure.handle(),
        kind: Kind::Foreign,
    };
    assert_eq!(rig.owner.send(fetch).await.unwrap().unwrap().0, hash(2));

    // Work on the captured stream itself can't be waited for.
    exposure.region().set_stream(named);
    let refused = rig
        .rdma
        .read(&remote.slice(..LEN).unwrap(), exposure.region().clone())
        .await
        .unwrap_err();
    assert_eq!(cuda_error(&refused.error), &CudaError::Capturing);
    assert_eq!(
        cuda_error(&exposure.update().await.commit().unwrap_err()),
        &CudaError::Capturing
    );

    assert_eq!(
        result::ctx::get_current().unwrap(),
        Some(stream.context().cu_ctx())
    );
    // SAFETY: the stream is being captured, and the output is a local.
    unsafe { sys::cuStreamEndCapture(stream.cu_stream(), &mut null_mut()) }
        .result()
        .unwrap();
}
