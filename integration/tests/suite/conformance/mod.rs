//! One suite of promises, instantiated for every transport and kind of memory.

pub mod faults;
pub mod moves;
mod overlap;
pub mod rights;
pub mod versions;

use actix_mesh_integration::{
    data::Kind,
    rig::{Rig, Setup},
};
use actix_rdma::{ErrorKind, Failed, Handle, Transport};

/// Makes a test of each listed case. The attributes go on every test.
macro_rules! cases {
    (@one [$(#[$attribute:meta])*] $setup:expr, $module:ident, $case:ident) => {
        #[actix::test]
        $(#[$attribute])*
        async fn $case() {
            let rig = actix_mesh_integration::rig::Rig::start($setup).await;
            $crate::conformance::$module::$case(&rig).await;
            rig.proc.stop().await;
        }
    };
    ($attributes:tt $setup:expr => $($module:ident: $($case:ident),*;)*) => {
        $($(cases!(@one $attributes $setup, $module, $case);)*)*
    };
}

/// The cases that hold wherever the owner is.
macro_rules! conformance {
    ($attributes:tt $setup:expr) => {
        cases!($attributes $setup =>
            moves:
                any_length_is_read_and_written,
                ranges_move_only_their_bytes,
                unequal_lengths_have_one_outcome,
                a_batch_runs_again,
                a_busy_owner_delays_nothing,
                handles_work_in_their_own_proc,
                many_reads_survive_dropped_ones,
                an_exposed_region_is_a_destination;
            rights:
                read_only_memory_refuses_writes,
                a_revoked_handle_touches_nothing,
                a_forged_handle_reaches_nothing,
                one_revoked_read_fails_no_other,
                nothing_lands_after_revoke;
            versions:
                reads_report_and_demand_versions,
                reads_never_mix_versions,
                a_version_waits_for_every_open_update,
                a_write_with_no_update_is_no_version,
                a_read_into_exposed_memory_is_its_next_version,
                writes_on_another_thread_never_tear_a_version;
        );
    };
}

/// The cases that need the owner in another process.
macro_rules! conformance_across_processes {
    ($attributes:tt $setup:expr) => {
        cases!($attributes $setup =>
            faults:
                a_handle_can_be_passed_on,
                a_dead_owner_is_named,
                a_stalled_read_ends_and_stays_quiet,
                a_failed_write_never_overtakes_a_later_one,
                a_stopped_reader_never_blocks_an_update,
                a_stopped_writer_is_waited_out_or_quarantined,
                a_stopped_proc_refuses_ops;
        );
    };
}

/// Reads all of `remote` into new local memory, which holds the bytes of `seed` until then.
pub async fn read_all(rig: &Rig, remote: &Handle, seed: u64) -> Vec<u8> {
    let reading = rig.rdma.read(remote, rig.local(remote.len(), seed));
    reading.await.unwrap().to_vec().unwrap()
}

/// How an op failed, if it did.
pub fn kind_of<T, M>(result: Result<T, Failed<M>>) -> Option<ErrorKind> {
    result.err().map(|failed| failed.error.kind().clone())
}

/// Makes a module of tests for each transport and kind of memory.
macro_rules! instances {
    ($($name:ident: $transport:ident, $kind:ident, [$($suite:ident),*] $attributes:tt;)*) => {$(
        mod $name {
            use super::*;
            $($suite!($attributes Setup::new(Transport::$transport, Kind::$kind));)*
        }
    )*};
}

instances! {
    loopback_allocated: Loopback, Allocated, [conformance] [];
    loopback_foreign: Loopback, Foreign, [conformance] [];
    shm_allocated: Shm, Allocated, [conformance, conformance_across_processes] [];
    shm_foreign: Shm, Foreign, [conformance, conformance_across_processes] [];
    tcp_allocated: Tcp, Allocated, [conformance, conformance_across_processes] [];
    tcp_foreign: Tcp, Foreign, [conformance, conformance_across_processes] [];
    verbs_allocated: Verbs, Allocated, [conformance, conformance_across_processes]
        [#[ignore = "needs a verbs device"]];
    verbs_foreign: Verbs, Foreign, [conformance, conformance_across_processes]
        [#[ignore = "needs a verbs device"]];
}
