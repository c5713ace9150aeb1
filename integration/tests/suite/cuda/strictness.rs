//! The stand-in punishes what it claims to. If it didn't, the other tests would show little.

use std::ptr::null_mut;

use cudarc::driver::{
    CudaContext, result,
    sys::{self, CUresult::*},
};

use super::stand_in;

#[test]
fn the_stand_in_is_strict() {
    let Some(_) = stand_in("") else { return };

    let mut address = 0;
    let page = rustix::param::page_size();
    // SAFETY: each output is a local, and each range is within its allocation.
    unsafe {
        assert_eq!(
            sys::cuMemAlloc_v2(&mut address, 8),
            CUDA_ERROR_NOT_INITIALIZED
        );
        result::init().unwrap();
        assert_eq!(
            sys::cuMemAlloc_v2(&mut address, 8),
            CUDA_ERROR_INVALID_CONTEXT
        );

        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let device = result::malloc_sync(2 * page).unwrap();

        let (_reader, writer) = std::io::pipe().unwrap();
        assert_eq!(
            libc::write(std::os::fd::AsRawFd::as_raw_fd(&writer), device as _, 1),
            -1,
            "the host can read it"
        );

        let pinned = result::malloc_host(1, 0).unwrap().cast::<u8>();
        pinned.write_volatile(1);
        result::memset_d8_async(device, 7, 1, stream.cu_stream()).unwrap();
        sys::cuMemcpyAsync(pinned as u64, device, 1, stream.cu_stream())
            .result()
            .unwrap();
        assert_eq!(pinned.read_volatile(), 1);

        stream.synchronize().unwrap();
        assert_eq!(pinned.read_volatile(), 7);

        let mut fd = -1;
        let dmabuf = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        let mut export = |start, len| {
            sys::cuMemGetHandleForAddressRange((&raw mut fd).cast(), start, len, dmabuf, 0)
        };
        let aligned = device.next_multiple_of(page as u64);
        assert_eq!(
            [export(device, page), export(aligned, page - 1)],
            [CUDA_ERROR_INVALID_VALUE; 2]
        );
        assert_eq!(export(aligned, page), CUDA_SUCCESS);

        stream
            .begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)
            .unwrap();
        assert_eq!(
            sys::cuMemAlloc_v2(&mut address, 8),
            CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
        );
        let ended = sys::cuStreamEndCapture(stream.cu_stream(), &mut null_mut());
        assert_eq!(ended, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    }
}
