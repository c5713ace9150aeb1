#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| actix_mesh_fuzz::in_bounded_memory(
    actix_mesh::fuzzing::tls,
    input
));
