//! The `rdma-doctor` command.

fn main() -> std::process::ExitCode {
    rdma_doctor::run(std::env::args_os().skip(1)).into()
}
