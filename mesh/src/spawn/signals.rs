//! What SIGINT and SIGTERM do to a proc that was told to stop on them, and to its children.
//!
//! A service manager signals every process of a service at once. So a child doesn't act on a
//! signal: it tells its owner, which stops it only if the signal was for that child alone.

use std::time::Duration;

use tokio::{sync::broadcast, time::sleep};

use super::catch::{Caught, catch, last_caught};
use crate::{Error, Proc};

/// Signals within this time of each other are taken for one.
const TOGETHER: Duration = Duration::from_secs(1);

async fn next(signals: &mut broadcast::Receiver<Caught>) -> Caught {
    loop {
        // The channel never closes, so an error only means that there were many.
        if let Ok(signal) = signals.recv().await {
            return signal;
        }
    }
}

/// From now on, a signal stops the proc and ends the process.
pub(crate) fn stop_on_signals(proc: &Proc) -> Result<(), Error> {
    let mut signals = catch().map_err(Error::io("handle signals"))?;
    let proc = proc.borrowed();

    // Handlers can't be taken back, so this task stays to end the process even if the proc stops
    // first.
    proc.node.io.clone().spawn(async move {
        let first = next(&mut signals).await;

        if first.is_shared {
            // The program drains, and needs the proc for that. Only somebody who insists cuts it
            // short.
            sleep(TOGETHER).await;
            next(&mut signals.resubscribe()).await;
        } else {
            tokio::select! {
                () = proc.stop() => {}
                _ = next(&mut signals) => {}
            }
        }

        // Shells report a death by signal with this status.
        std::process::exit(128 + first.number);
    });
    Ok(())
}

/// In a child: runs `tell_owner` for each signal, in place of ending.
pub(super) fn defer_to_owner(
    mut tell_owner: impl FnMut(),
) -> std::io::Result<impl Future<Output = ()>> {
    let mut signals = catch()?;

    Ok(async move {
        loop {
            next(&mut signals).await;
            tell_owner();
        }
    })
}

/// In the owner of a child that has just been signalled: whether this process was too.
pub(super) async fn was_for_all() -> bool {
    sleep(TOGETHER).await;

    // The child's notice may have been slow to come.
    last_caught().is_some_and(|last| last.elapsed() < 10 * TOGETHER)
}
