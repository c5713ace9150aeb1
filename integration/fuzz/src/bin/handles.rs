//! Whatever is taken for a handle survives both encodings, and slices only within itself.
#![no_main]

use actix_rdma::Handle;
use bincode::config::legacy;

fn handles(input: &[u8]) {
    let decode = |bytes| bincode::serde::decode_from_slice::<Handle, _>(bytes, legacy());
    let Ok((handle, used)) = decode(input) else {
        return;
    };
    assert_eq!(
        bincode::serde::encode_to_vec(&handle, legacy()).unwrap(),
        input[..used]
    );
    assert_eq!(
        serde_json::from_value::<Handle>(serde_json::to_value(&handle).unwrap()).unwrap(),
        handle
    );
    assert_eq!(input[0], 2, "another format was taken");

    let Some([start, end]) = input[used..]
        .as_chunks()
        .0
        .first_chunk()
        .map(|ends| ends.map(usize::from_le_bytes))
    else {
        return;
    };
    assert_eq!(
        handle.slice(start..=end).is_ok(),
        end < handle.len() && start <= end + 1
    );
    let Ok(slice) = handle.slice(start..end) else {
        return assert!(start > end || end > handle.len());
    };
    assert!(end <= handle.len() && slice.len() == end - start);
    assert_eq!(
        (slice.owner(), slice.is_writable()),
        (handle.owner(), handle.is_writable())
    );
    let bytes = bincode::serde::encode_to_vec(&slice, legacy()).unwrap();
    assert_eq!(decode(&bytes).unwrap().0, slice);
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| actix_mesh_fuzz::in_bounded_memory(handles, input));
