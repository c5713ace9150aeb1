//! Numbered messages between the parties, across verdicts and revivals.
//!
//! A party writes to each peer in *sessions*. A session uses one id of the peer, until that is
//! declared dead. The party then reconnects, tries the old ids and handles once more, and begins
//! the next session.

use std::{cell::RefCell, collections::HashMap, rc::Rc, time::Duration};

use actix::prelude::*;
use actix_mesh::{ActorId, BoxError, Proc, ProcId, RemoteAddr, SendError, remote};
use actix_rdma::{Exposure, Handle, Rdma, Region};
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::timeout};

use super::{
    protocol::{Event, Postmark},
    shared::Party,
};

const MAILBOX: &str = "mailbox";
/// The length of the memory that each party exposes.
const EXPOSED: usize = 100;
/// A handshake that began during a partition may take long to notice its end, so it is given up.
/// Each that is gets twice as long the next time, or a slow machine would finish none.
const FIRST_RECONNECT_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Mail {
    pub proc: Proc,
    /// By each peer's first id, what changes whenever it has answered.
    answers: RefCell<HashMap<ProcId, watch::Receiver<()>>>,
}

impl Mail {
    pub fn new(proc: Proc) -> Self {
        let answers = RefCell::default();
        Self { proc, answers }
    }
}

struct Mailbox {
    party: Rc<Party>,
    exposure: Exposure<Region>,
}

impl Actor for Mailbox {
    type Context = Context<Self>;
}

/// It is answered with a handle to the receiver's memory.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Handle")]
struct Letter(Postmark);

impl Handler<Letter> for Mailbox {
    type Result = MessageResult<Letter>;

    fn handle(&mut self, Letter(postmark): Letter, _: &mut Context<Self>) -> Self::Result {
        self.party.record(Event::Handled(postmark));
        MessageResult(self.exposure.handle())
    }
}

remote!(Mailbox: Letter);

/// The letters to one id of a peer.
struct Session {
    mailbox: RemoteAddr<Mailbox>,
    /// That of the next letter.
    postmark: Postmark,
    /// A handle that has this id, and has been read.
    handle: Option<Handle>,
}

impl Session {
    fn id(&self) -> ProcId {
        self.mailbox.id().proc()
    }

    fn letter(&mut self) -> Letter {
        let letter = Letter(self.postmark);
        self.postmark.number += 1;
        letter
    }
}

impl Party {
    pub(super) async fn open_mailbox(self: &Rc<Self>) -> Result<(), BoxError> {
        let rdma = Rdma::of(&self.mail.proc)?;
        let mailbox = Mailbox {
            party: self.clone(),
            exposure: rdma.expose(Region::from(rdma.alloc(EXPOSED)?)).await?,
        };

        self.mail.proc.export(MAILBOX, mailbox.start())?;
        Ok(())
    }

    pub(super) async fn meet(self: &Rc<Self>, peers: &[ProcId]) {
        let mut known = self.mail.answers.take();
        let mut answers = HashMap::new();

        for peer in peers.iter().map(|peer| peer.first()) {
            let mut answered = known.remove(&peer).unwrap_or_else(|| self.write_to(peer));
            answered.mark_unchanged();
            answers.insert(peer, answered);
        }

        let awaited = Vec::from_iter(answers.values().cloned());
        self.mail.answers.replace(answers);
        for mut answered in awaited {
            let _ = answered.changed().await;
        }
    }

    /// Keeps writing to `peer`, until the result is dropped.
    fn write_to(self: &Rc<Self>, peer: ProcId) -> watch::Receiver<()> {
        let (answered, answers) = watch::channel(());

        self.spawn(async move |party| {
            tokio::select! {
                () = answered.closed() => Ok(()),
                ended = party.keep_writing(peer, &answered) => ended,
            }
        });
        answers
    }

    async fn keep_writing(
        &self,
        peer: ProcId,
        answered: &watch::Sender<()>,
    ) -> Result<(), BoxError> {
        let mut dead: Vec<Session> = Vec::new();

        loop {
            let mut session = self.begin_session(peer, dead.len() as u64).await;

            while let Ok(handle) = self.send_burst(&mut session).await {
                if session.handle.is_none() {
                    let handle = handle
                        .renewed(session.id())
                        .ok_or("another proc answered")?;
                    match self.read(&handle).await? {
                        Ok(()) => session.handle = Some(handle),
                        Err(_) if self.is_dead(session.id()) => continue,
                        Err(error) => return Err(format!("a live id's handle: {error}").into()),
                    }
                    self.try_dead_ids(&mut dead, session.id()).await?;
                }

                answered.send_replace(());
                self.pause(100).await;
            }

            session.postmark.is_to_dead_id = true;
            dead.push(session);
        }
    }

    async fn begin_session(&self, peer: ProcId, session: u64) -> Session {
        let proc = &self.mail.proc;
        let mut limit = FIRST_RECONNECT_TIMEOUT;

        let id = loop {
            match timeout(limit, proc.reconnect(peer)).await {
                Ok(Ok(id)) => break id,
                Ok(Err(_)) => self.pause(100).await,
                Err(_) => limit *= 2,
            }
        };

        Session {
            mailbox: proc.addr(ActorId::new(id, MAILBOX)),
            postmark: Postmark {
                from: proc.id().first(),
                session,
                number: 0,
                is_to_dead_id: false,
            },
            handle: None,
        }
    }

    /// Sends some one-way letters, and then a call.
    async fn send_burst(&self, session: &mut Session) -> Result<Handle, SendError> {
        for _ in 0..self.pick(4) {
            let letter = session.letter();
            session.mailbox.do_send(letter);
        }

        let Letter(postmark) = session.letter();
        let answer = session.mailbox.send(Letter(postmark)).await;
        if let Err(error) = &answer {
            self.record(Event::Unanswered {
                postmark,
                error: error.clone(),
                is_dead: self.is_dead(session.id()),
            });
        }
        answer
    }

    /// Uses the addresses and handles of the sessions that have ended, now that the peer is back.
    async fn try_dead_ids(&self, dead: &mut [Session], new: ProcId) -> Result<(), BoxError> {
        for session in dead {
            let Some(handle) = session.handle.clone() else {
                continue;
            };

            let letter = session.letter();
            self.record(Event::Revived {
                old: session.id(),
                new,
                old_call: session.mailbox.send(letter).await.map(drop),
                old_read: self.read(&handle).await?,
            });
        }
        Ok(())
    }

    async fn read(&self, handle: &Handle) -> Result<Result<(), actix_rdma::Error>, BoxError> {
        let rdma = Rdma::of(&self.mail.proc)?;
        let local = Region::from(vec![0; EXPOSED]);
        Ok(rdma.read(handle, local).await.map(drop).map_err(Into::into))
    }

    fn is_dead(&self, id: ProcId) -> bool {
        self.mail.proc.cause_of_death(id).is_some()
    }
}
