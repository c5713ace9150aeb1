//! A link's task on the I/O thread: it dials, reads, writes, beats, and judges whether the peer lives.

use std::{
    future::poll_fn,
    io,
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
    frame::Deframer,
    state::{Link, Router},
};
use crate::{
    Cause,
    net::{DialError, PeerStream, Purpose, Stream},
};

/// Silence is counted in ticks, not by the clock, so a proc that was itself suspended blames nobody.
const TICKS_TO_LIMIT: u32 = 16;
const BEATS_TO_LIMIT: u32 = 6;
/// Acks and credit wait this long for a frame to ride on.
const SETTLE_DELAY: Duration = Duration::from_millis(2);
const WRITE_LIMIT: usize = 1 << 20;
const LONGEST_REDIAL_PAUSE: Duration = Duration::from_millis(250);

/// Where a link's connections come from.
pub(crate) enum Connections {
    Dial,
    Accept(mpsc::Receiver<PeerStream>),
}

struct Driver<R> {
    link: Arc<Link>,
    router: Arc<R>,
    heard: AtomicBool,
    /// The connection has been quiet for so long that a fresh one may do better than TCP's back-off.
    doubtful: Notify,
    last_error: Mutex<String>,
}

/// Runs a link until it ends.
pub(crate) async fn drive(link: Arc<Link>, router: Arc<impl Router>, connections: Connections) {
    let driver = Driver {
        link,
        router,
        heard: false.into(),
        doubtful: Notify::new(),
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
    async fn watch_silence(&self) -> Cause {
        let limit = self.router.credentials().liveness;
        let mut silent = 0;
        while silent < TICKS_TO_LIMIT {
            sleep(limit / TICKS_TO_LIMIT).await;
            silent = if self.heard.swap(false, Relaxed) {
                0
            } else {
                silent + 1
            };
            if silent == TICKS_TO_LIMIT / 2 {
                self.doubtful.notify_waiters();
            }
        }
        let (address, detail) = (self.link.peer.address(), self.last_error.lock());
        Cause::Unreachable(format!(
            "{address} was silent for the liveness limit of {limit:?}{detail}"
        ))
    }

    async fn keep_dialling(&self) -> Cause {
        let (credentials, peer) = (self.router.credentials(), self.link.peer);
        let (address, patience) = (
            peer.address().into(),
            (credentials.liveness / 4).max(Duration::from_secs(1)),
        );
        let mut pause = Duration::ZERO;
        loop {
            match timeout(
                patience,
                credentials.dial(&address, Some(peer.incarnation()), Purpose::Link),
            )
            .await
            {
                Ok(Ok(caller)) => {
                    pause = Duration::ZERO;
                    tokio::select! {
                        biased;
                        verdict = self.serve(caller) => if let Some(cause) = verdict { return cause },
                        () = self.doubtful.notified() => {}
                    }
                    self.detach();
                }
                Ok(Err(error)) => {
                    if let Some(cause) = self.judge(error) {
                        return cause;
                    }
                }
                Err(_) => {}
            }
            sleep(pause).await;
            pause = (pause * 2 + Duration::from_millis(1)).min(LONGEST_REDIAL_PAUSE);
        }
    }

    /// The verdict, if a failed dial proves that the peer is gone.
    fn judge(&self, error: DialError) -> Option<Cause> {
        match error {
            DialError::Rejected(reason) => Some(Cause::Rejected(reason)),
            DialError::Io(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                let address = self.link.peer.address();
                Some(Cause::Unreachable(format!(
                    "nothing listens at {address}; it ended, or announces a wrong address"
                )))
            }
            DialError::Io(error) => {
                *self.last_error.lock() = format!(" (last try: {error})");
                None
            }
        }
    }

    /// Tells a death from a reset, by dialling a peer that has not dialled again. It ends only with a verdict.
    async fn probe(&self) -> Cause {
        let (credentials, peer) = (self.router.credentials(), self.link.peer);
        loop {
            sleep(LONGEST_REDIAL_PAUSE).await;
            let dialled = credentials
                .dial(
                    &peer.address().into(),
                    Some(peer.incarnation()),
                    Purpose::Identify,
                )
                .await;
            if let Some(cause) = dialled.err().and_then(|error| self.judge(error)) {
                return cause;
            }
        }
    }

    async fn keep_accepting(&self, mut incoming: mpsc::Receiver<PeerStream>) -> Cause {
        let mut next = incoming.recv().await;
        while let Some(caller) = next {
            next = tokio::select! {
                biased;
                verdict = self.serve(caller) => {
                    if let Some(cause) = verdict {
                        return cause;
                    }
                    self.detach();
                    tokio::select! {
                        biased;
                        next = incoming.recv() => next,
                        cause = self.probe() => return cause,
                    }
                }
                newer = incoming.recv() => newer,
            };
        }
        Cause::LocalStop
    }

    fn detach(&self) {
        self.link.attach(None);
        self.link.note_progress();
    }

    /// Serves one connection. `None` means that it broke, which says nothing yet about the peer.
    async fn serve(
        &self,
        PeerStream {
            liveness, stream, ..
        }: PeerStream,
    ) -> Option<Cause> {
        let stream = Arc::new(stream);
        self.heard.store(true, Relaxed);
        self.last_error.lock().clear();
        self.link.attach(Some(stream.clone()));
        let beat = async {
            loop {
                sleep(liveness / BEATS_TO_LIMIT).await;
                self.link.settle(true);
            }
        };
        let settle = async {
            loop {
                sleep(SETTLE_DELAY).await;
                self.link.settle(false);
                self.link.wants_settling.notified().await;
            }
        };
        tokio::select! {
            biased;
            verdict = self.read(&stream) => verdict,
            never = self.write(&stream) => never,
            never = settle => never,
            never = beat => never,
        }
    }

    async fn read(&self, stream: &Stream) -> Option<Cause> {
        let (mut deframer, mut conversation) = (Deframer::new(), Conversation::default());
        loop {
            let receive =
                poll_fn(|cx| conversation.poll(stream.poll_recv(cx, deframer.space()), cx));
            let count = receive.await.ok().filter(|count| *count > 0)?;
            conversation.heard(count);
            self.heard.store(true, Relaxed);
            let mut goodbye = false;
            let taken = {
                let (router, mut batch) = (&*self.router, R::Batch::default());
                deframer.advance(count, |frame| {
                    self.link
                        .receive(frame, router, &mut batch)
                        .map(|is| goodbye |= is)
                })
            };
            self.link.note_progress();
            match taken {
                Err(malformed) => return Some(Cause::Unreachable(malformed.to_string())),
                Ok(()) if goodbye => return Some(Cause::ShutDown),
                Ok(()) if count >= 16 << 10 => yield_now().await,
                Ok(()) => {}
            }
        }
    }

    /// Never ends: after an error the reader still has the peer's last frames to take, and then sees the break.
    async fn write(&self, stream: &Arc<Stream>) -> Option<Cause> {
        while let Ok(emptied) = stream
            .write_with(|| self.link.write(stream, WRITE_LIMIT))
            .await
        {
            if emptied {
                self.link.wants_flush.notified().await
            } else {
                yield_now().await
            }
        }
        let _ = stream.socket().shutdown(std::net::Shutdown::Write);
        std::future::pending().await
    }
}
