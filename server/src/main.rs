//! The `actix-mesh-store` command.

fn main() -> std::process::ExitCode {
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::WARN)
        .with_ansi(false)
        .with_writer(std::io::stderr)
        .init();

    actix_mesh_store::run("actix-mesh-store", std::env::args_os().skip(1)).into()
}
