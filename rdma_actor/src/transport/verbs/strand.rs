//! A run's work on one path, and the loop that drives all of its paths together.

use std::{future::poll_fn, task::Poll};

use tokio_util::sync::CancellationToken;

use super::{
    lane::{Fault, Lane},
    rails::Rails,
    routes::Path,
    window::Window,
};

/// Polls before sleeping: some tens of microseconds, which covers a round trip. Counting them needs no clock.
const SPINS: u32 = 1000;
/// With more bytes than this in flight, a wake-up costs nothing by comparison.
const SPIN_BYTES: u64 = 64 << 10;
/// Rounds of completions between yields, which let the deadline be seen.
const ROUNDS_A_TURN: u32 = 16;

pub struct Strand {
    pub path: Path,
    pub window: Window,
    pub lane: Option<Lane>,
    pub fault: Option<Fault>,
}

impl Strand {
    pub fn new(path: Path) -> Self {
        Self {
            path,
            window: Window::default(),
            lane: None,
            fault: None,
        }
    }

    /// Acts on the lane, if it has work and has not failed.
    #[inline]
    fn step<T>(
        &mut self,
        act: impl FnOnce(&mut Lane, &mut Window) -> Result<T, Fault>,
    ) -> Option<T> {
        let lane = self
            .lane
            .as_mut()
            .filter(|_| self.fault.is_none() && !self.window.is_done())?;
        act(lane, &mut self.window)
            .map_err(|fault| self.fault = Some(fault))
            .ok()
    }
}

/// Pumps every strand. Returns whether anything completed, and the bytes now in flight.
#[inline]
fn pump(strands: &mut [Strand]) -> (bool, u64) {
    let pump_one = |strand: &mut Strand| {
        strand.step(|lane, window| Ok((lane.pump(window)?, window.bytes_in_flight())))
    };
    strands
        .iter_mut()
        .filter_map(pump_one)
        .fold((false, 0), |all, one| (all.0 | one.0, all.1 + one.1))
}

/// Ends when each strand that has a lane is done or has a fault, or else on `stop`, with false.
pub async fn drive(strands: &mut [Strand], rails: &Rails, stop: &CancellationToken) -> bool {
    let (mut spins, mut rounds) = (0, 0);
    loop {
        match pump(strands) {
            (_, 0) => return true,
            (true, _) => {
                (spins, rounds) = (0, rounds + 1);
                if rounds % ROUNDS_A_TURN == 0 {
                    actix_mesh_runtime::yield_now().await;
                    if stop.is_cancelled() {
                        return false;
                    }
                }
            }
            (false, ..=SPIN_BYTES) if spins < SPINS => spins += 1,
            (false, _) => {
                if stop
                    .run_until_cancelled(sleep(strands, rails))
                    .await
                    .is_none()
                {
                    return false;
                }
            }
        }
    }
}

/// Waits for a completion, or for a port to change.
async fn sleep(strands: &mut [Strand], rails: &Rails) {
    let changed = rails.changed.notified();
    for strand in strands.iter_mut() {
        let rail = &rails.all[strand.path.local as usize];
        strand.step(|lane, _| {
            if rail.address() == Some(lane.address) {
                lane.arm()
            } else {
                Err(Fault::PortDown)
            }
        });
    }
    // What completed before the arming raises no event.
    if let (false, 1..) = pump(strands) {
        let event = poll_fn(|cx| {
            let mut events = strands
                .iter_mut()
                .filter_map(|strand| strand.step(|lane, _| Ok(lane.poll_event(cx))));
            if events.any(|event| event.is_ready()) {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        });
        tokio::select! {
            biased;
            () = event => {}
            () = changed => {}
        }
    }
}
