//! The conformance suite with device memory at either end, and with each fallback forced in turn.

use actix_mesh_integration::{
    data::Kind::{self, Allocated, Cuda, Cudarc, Foreign},
    rig::Setup,
};
use actix_rdma::Transport;

/// Makes a module of tests for each transport, local and remote memory, and failing driver call.
macro_rules! on_stand_in_instances {
    ($(
        $name:ident: $transport:ident, $local:expr, $remote:expr, $failing:literal,
        [$($suite:ident),*] $attributes:tt;
    )*) => {$(
        mod $name {
            use super::*;

            fn setup() -> Option<Setup> {
                crate::cuda::stand_in($failing)?;
                Some(Setup { transport: Transport::$transport, local: $local, remote: $remote })
            }

            $($suite!($attributes match setup() { Some(setup) => setup, None => return });)*
        }
    )*};
}

/// For a path that differs from a fully tested one only in how it is chosen.
macro_rules! essentials {
    ($attributes:tt $setup:expr) => {
        cases!($attributes $setup =>
            moves: ranges_move_only_their_bytes, a_batch_runs_again;
            rights: a_revoked_handle_touches_nothing;
            versions: reads_report_and_demand_versions;
        );
    };
}

on_stand_in_instances! {
    loopback_cpu_to_cuda: Loopback, Foreign, Cuda(0), "", [conformance] [];
    loopback_cuda_to_cpu: Loopback, Cuda(0), Allocated, "", [conformance] [];
    loopback_cuda_to_cuda: Loopback, Cuda(0), Cuda(1), "", [conformance] [];
    shm_cpu_to_cuda: Shm, Allocated, Cuda(0), "", [conformance, conformance_across_processes] [];
    shm_cuda_to_cpu: Shm, Cuda(1), Foreign, "", [conformance, conformance_across_processes] [];
    shm_ipc: Shm, Cuda(0), Cuda(1), "", [conformance, conformance_across_processes] [];
    shm_ipc_refused_by_the_peer: Shm, Cuda(0), Cuda(1), "cuIpcOpenMemHandle_v2",
        [conformance, conformance_across_processes] [];
    shm_ipc_refused_by_the_owner: Shm, Cuda(0), Cuda(0), "cuIpcGetMemHandle", [essentials] [];
    shm_stream_ordered: Shm, Cudarc(0), Cudarc(1), "", [essentials] [];
    tcp_cpu_to_cuda: Tcp, Foreign, Cuda(1), "", [conformance, conformance_across_processes] [];
    tcp_cuda_to_cpu: Tcp, Cuda(0), Allocated, "", [conformance, conformance_across_processes] [];
    tcp_cuda_to_cuda: Tcp, Cuda(0), Cuda(1), "", [conformance, conformance_across_processes] [];
    tcp_pinning_refused: Tcp, Cuda(0), Cuda(1), "cuMemHostRegister_v2", [essentials] [];
    // Only the stand-in's first GPU exports dmabufs. No NIC takes them, or its memory, so both end
    // in staging.
    verbs_cuda_to_cuda: Verbs, Cuda(0), Cuda(1), "",
        [essentials] [#[ignore = "needs a verbs device"]];
    verbs_cpu_to_cuda: Verbs, Allocated, Cuda(0), "",
        [essentials] [#[ignore = "needs a verbs device"]];
}

/// `integration/gpu/test` runs these.
mod on_real_gpu {
    use super::*;

    fn kind(variable: &str) -> Kind {
        let name = std::env::var(variable).expect("run this through integration/gpu/test");
        match name.strip_prefix("cuda:") {
            Some(index) => Cuda(index.parse().expect("it is cpu or cuda:N")),
            None => Allocated,
        }
    }

    macro_rules! over {
        ($($name:ident: $transport:ident, [$($suite:ident),*];)*) => {$(
            mod $name {
                use super::*;

                fn setup() -> Setup {
                    Setup {
                        transport: Transport::$transport,
                        local: kind("ACTIX_TEST_LOCAL"),
                        remote: kind("ACTIX_TEST_REMOTE"),
                    }
                }

                $($suite!([#[ignore = "needs a GPU: run integration/gpu/test"]] setup());)*
            }
        )*};
    }

    over! {
        loopback: Loopback, [conformance];
        shm: Shm, [conformance, conformance_across_processes];
        tcp: Tcp, [conformance, conformance_across_processes];
        nic: Verbs, [conformance, conformance_across_processes];
    }
}
