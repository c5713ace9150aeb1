//! A graceful stop on Ctrl-C.

use tokio::signal::unix::{SignalKind, signal};

use crate::{Error, Proc};

pub(crate) fn stop_on_signals(proc: &Proc) -> Result<(), Error> {
    let (proc, _io) = (proc.borrowed(), proc.node.io.enter());
    let listen = |kind| signal(kind).map_err(Error::io("handle signals"));
    let (mut interrupt, mut terminate) = (
        listen(SignalKind::interrupt())?,
        listen(SignalKind::terminate())?,
    );
    // Handlers can't be taken back, so this task stays to end the process even if the proc stops first.
    tokio::spawn(async move {
        let mut next = async || {
            tokio::select! {
                _ = interrupt.recv() => libc::SIGINT,
                _ = terminate.recv() => libc::SIGTERM,
            }
        };
        let first = next().await;
        tokio::select! {
            () = proc.stop() => {}
            _ = next() => {}
        }
        std::process::exit(128 + first);
    });
    Ok(())
}
