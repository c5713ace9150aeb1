//! A link's task on the I/O thread. It keeps a connection up, reads and writes it, and judges
//! whether the peer lives.
//!
//! A broken connection says nothing about the peer: the dialling end dials again, and the session
//! goes on. The peer's incarnation counts as gone, which is final, only if one of these happens:
//!
//! - It says goodbye, or breaks the protocol.
//! - Nothing listens at its address, or what does listen there rejects us.
//! - Nothing has come from it for the liveness limit. Both ends send heartbeats to prevent that.

use std::{
    convert::Infallible,
    future::{pending, poll_fn},
    io,
    net::Shutdown,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use actix_mesh_runtime::spin::Conversation;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, mpsc},
    task::yield_now,
    time::{sleep, timeout},
};

use super::{
    frame::{Deframer, Malformed},
    handle::Link,
    receive::{Router, receive},
};
use crate::{
    Cause, Rejection,
    net::{Callee, DialError, PeerStream, Purpose, Stream},
};

/// Silence is counted in ticks, not by the clock, so a proc that was itself suspended blames
/// nobody. So many make up the liveness limit.
const TICKS_TO_LIMIT: u32 = 16;
/// So many heartbeats are sent within the peer's liveness limit.
const BEATS_TO_LIMIT: u32 = 6;
/// Acks and credit wait this long for a frame to ride on.
const ACK_DELAY: Duration = Duration::from_millis(2);
/// The most that is written before other tasks get to run.
const WRITE_LIMIT: usize = 1 << 20;
/// After a read of this size, other tasks get to run.
const LARGE_READ: usize = 16 << 10;
const SHORTEST_DIAL_TIMEOUT: Duration = Duration::from_secs(1);
const LONGEST_REDIAL_PAUSE: Duration = Duration::from_millis(250);

/// Where a link's connections come from.
pub(crate) enum Connections {
    Dial,
    Accept(mpsc::Receiver<PeerStream>),
}

/// What the parts of the task share.
struct Driver<R> {
    link: Arc<Link>,
    router: Arc<R>,
    /// Whether anything has come from the peer since the last tick.
    heard: AtomicBool,
    /// The connection has been quiet for so long that a fresh one may do better than TCP's
    /// back-off.
    stalled: Notify,
    /// Why the latest dial failed, for the verdict to quote.
    last_error: Mutex<Option<io::Error>>,
}

/// Runs a link until it ends.
pub(crate) async fn drive(link: Arc<Link>, router: Arc<impl Router>, connections: Connections) {
    let driver = Driver {
        link,
        router,
        heard: AtomicBool::new(false),
        stalled: Notify::new(),
        last_error: Mutex::default(),
    };

    let serve = async {
        match connections {
            Connections::Dial => driver.keep_dialling().await,
            Connections::Accept(incoming) => driver.keep_accepting(incoming).await,
        }
    };
    let cause = tokio::select! {
        biased;
        cause = serve => cause,
        cause = driver.watch_silence() => cause,
        () = driver.link.ended.cancelled() => return,
    };

    driver.link.attach(None);
    driver.router.peer_lost(driver.link.peer, cause).await;
}

impl<R: Router> Driver<R> {
    /// Ends once the peer has been silent for the liveness limit.
    async fn watch_silence(&self) -> Cause {
        let limit = self.router.credentials().liveness;

        let mut silent_ticks = 0;
        while silent_ticks < TICKS_TO_LIMIT {
            sleep(limit / TICKS_TO_LIMIT).await;

            if self.heard.swap(false, Relaxed) {
                silent_ticks = 0;
            } else {
                silent_ticks += 1;
            }
            if silent_ticks == TICKS_TO_LIMIT / 2 {
                self.stalled.notify_waiters();
            }
        }

        let address = self.link.peer.address();
        let detail = match &*self.last_error.lock() {
            Some(error) => format!(" (last try: {error})"),
            None => String::new(),
        };
        Cause::Unreachable(format!(
            "{address} was silent for the liveness limit of {limit:?}{detail}"
        ))
    }

    /// The dialling end: serves one connection after another, until there is a verdict.
    async fn keep_dialling(&self) -> Cause {
        let liveness = self.router.credentials().liveness;
        let dial_timeout = (liveness / 4).max(SHORTEST_DIAL_TIMEOUT);
        let mut pause = Duration::ZERO;

        loop {
            let verdict = match timeout(dial_timeout, self.dial(Purpose::Link)).await {
                Ok(Ok(peer)) => {
                    pause = Duration::ZERO;
                    self.serve_until_stalled(peer).await
                }
                Ok(Err(error)) => self.judge(error),
                Err(_timed_out) => None,
            };
            if let Some(cause) = verdict {
                return cause;
            }

            sleep(pause).await;
            pause = (pause * 2 + Duration::from_millis(1)).min(LONGEST_REDIAL_PAUSE);
        }
    }

    async fn serve_until_stalled(&self, peer: PeerStream) -> Option<Cause> {
        let verdict = tokio::select! {
            biased;
            verdict = self.serve(peer) => verdict,
            () = self.stalled.notified() => None,
        };

        if verdict.is_none() {
            self.detach();
        }
        verdict
    }

    /// The accepting end: serves the newest connection, until there is a verdict.
    async fn keep_accepting(&self, mut incoming: mpsc::Receiver<PeerStream>) -> Cause {
        let mut next = incoming.recv().await;

        while let Some(peer) = next {
            let verdict = tokio::select! {
                biased;
                verdict = self.serve(peer) => verdict,
                newer = incoming.recv() => {
                    next = newer;
                    continue;
                }
            };
            if let Some(cause) = verdict {
                return cause;
            }

            // The connection broke. Either the peer dials again, or it turns out to be gone.
            self.detach();
            next = tokio::select! {
                biased;
                redialled = incoming.recv() => redialled,
                cause = self.probe() => return cause,
            };
        }
        Cause::LocalStop
    }

    /// Tells a death from a reset, by dialling a peer that has not dialled again. It ends only with
    /// a verdict.
    async fn probe(&self) -> Cause {
        loop {
            sleep(LONGEST_REDIAL_PAUSE).await;

            if let Err(error) = self.dial(Purpose::Identify).await
                && let Some(cause) = self.judge(error)
            {
                return cause;
            }
        }
    }

    async fn dial(&self, purpose: Purpose) -> Result<PeerStream, DialError> {
        let address = self.link.peer.address().into();
        let callee = Callee {
            run: self.link.peer.run,
            terms: self.link.terms,
        };
        self.router
            .credentials()
            .dial(&address, Some(callee), purpose)
            .await
    }

    /// The verdict, if a failed dial proves that the peer is gone.
    fn judge(&self, error: DialError) -> Option<Cause> {
        match error {
            DialError::Rejected(reason) => Some(Cause::Rejected(reason)),
            DialError::Expelled(terms) => {
                self.router.expelled_by(self.link.peer, terms);
                Some(Cause::Rejected(Rejection::Expelled))
            }
            DialError::Io(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                let address = self.link.peer.address();
                Some(Cause::Unreachable(format!(
                    "nothing listens at {address}; it ended, or announces a wrong address"
                )))
            }
            DialError::Io(error) => {
                *self.last_error.lock() = Some(error);
                None
            }
        }
    }

    fn detach(&self) {
        self.link.attach(None);
        self.link.note_progress();
    }

    /// Serves one connection. `None` means that it broke, which says nothing yet about the peer.
    async fn serve(&self, peer: PeerStream) -> Option<Cause> {
        let stream = Arc::new(peer.stream);
        self.heard.store(true, Relaxed);
        *self.last_error.lock() = None;
        self.link.attach(Some(stream.clone()));

        tokio::select! {
            biased;
            verdict = self.read(&stream) => verdict,
            never = self.write(&stream) => match never {},
            never = self.send_acks() => match never {},
            never = self.send_heartbeats(peer.liveness) => match never {},
        }
    }

    /// Reads until the connection breaks, or brings a verdict.
    async fn read(&self, stream: &Stream) -> Option<Cause> {
        let mut deframer = Deframer::new();
        let mut conversation = Conversation::default();

        loop {
            let read = poll_fn(|cx| {
                let read = stream.poll_recv(cx, deframer.space());
                conversation.poll(read, cx)
            });
            let count = match read.await {
                Ok(0) | Err(_) => return None,
                Ok(count) => count,
            };
            conversation.heard(count);
            self.heard.store(true, Relaxed);
            self.link.has_heard.store(true, Relaxed);

            let said_goodbye = self.take_frames(&mut deframer, count);
            self.link.note_progress();
            match said_goodbye {
                Ok(false) => {}
                Ok(true) => return Some(Cause::ShutDown),
                Err(malformed) => return Some(Cause::Unreachable(malformed.to_string())),
            }

            if count >= LARGE_READ {
                yield_now().await;
            }
        }
    }

    /// Acts on the frames that `count` new bytes complete. True if the peer's goodbye was one.
    fn take_frames(&self, deframer: &mut Deframer, count: usize) -> Result<bool, Malformed> {
        let mut batch = R::Batch::default();
        let mut said_goodbye = false;

        deframer.advance(count, |frame| {
            said_goodbye |= receive(&self.link, frame, &*self.router, &mut batch)?;
            Ok(())
        })?;
        Ok(said_goodbye)
    }

    /// Writes whenever the I/O thread is the link's writer.
    async fn write(&self, stream: &Arc<Stream>) -> Infallible {
        let write_once = || self.link.write(stream, WRITE_LIMIT);
        while let Ok(is_done) = stream.write_with(write_once).await {
            if is_done {
                self.link.wants_write.notified().await;
            } else {
                yield_now().await;
            }
        }

        // The reader still has the peer's last frames to take, and then sees the break itself.
        let _ = stream.socket().shutdown(Shutdown::Write);
        pending().await
    }

    async fn send_acks(&self) -> Infallible {
        loop {
            sleep(ACK_DELAY).await;
            self.link.send_acks();
            self.link.wants_acks.notified().await;
        }
    }

    async fn send_heartbeats(&self, peers_liveness: Duration) -> Infallible {
        loop {
            sleep(peers_liveness / BEATS_TO_LIMIT).await;
            self.link.send_heartbeat();
        }
    }
}
