//! The untyped part of an address: where its messages go, and in which form.

use std::sync::{Arc, OnceLock};

use serde::Serialize;

use super::body;
use crate::{
    ActorId, Cause,
    codec::{Envelope, Form},
    error::Failure,
    link::{Body, Link, Mode, Outgoing, Sent},
    node::Node,
    trace,
};

/// A mailbox, as seen from one proc.
pub(crate) struct Target {
    /// The proc that sends.
    pub node: Arc<Node>,
    pub id: ActorId,
    /// The form that the mailbox's proc reads.
    pub form: Form,
    /// Set by the first send to another proc. It never changes, since a link's end is final.
    link: OnceLock<Result<Arc<Link>, Cause>>,
}

impl Target {
    pub fn new(node: Arc<Node>, id: ActorId) -> Arc<Self> {
        // Every verdict covers a first id.
        if id.proc() != id.proc().first() {
            node.note_incarnation(id.proc());
        }

        Arc::new(Self {
            node,
            form: Form::towards(id.proc()),
            id,
            link: OnceLock::new(),
        })
    }

    pub fn is_local(&self) -> bool {
        self.id.proc().is_same_proc(self.node.id())
    }

    /// Whether this proc has declared the mailbox's proc dead. It asks nobody.
    pub fn is_known_gone(&self) -> bool {
        // A fork may take no lock, and its sends fail whichever actor they are for.
        self.node.check_not_forked().is_ok() && self.node.cause_of_death(self.id.proc()).is_some()
    }

    /// The form of the answer to a user's message. A one-way send ends with the mesh's own empty
    /// one.
    pub(super) fn reply_form(&self, mode: Mode) -> Form {
        match mode {
            Mode::Call => self.form,
            Mode::Post | Mode::Try => Form::Compact,
        }
    }

    /// Sends `value` to a receiver of the type `A`. It is serialized only if it leaves the proc.
    #[inline]
    pub(super) fn send<A: 'static, T: Serialize + Send + 'static>(
        &self,
        message: &'static str,
        envelope: Envelope,
        value: T,
        mode: Mode,
    ) -> Sent {
        let body = if self.is_local() {
            body::local::<A, T>(value)
        } else {
            let payload = envelope.seal(self.form, &value);
            Body::Wire(payload.map_err(Failure::undelivered)?)
        };

        self.send_body(message, body, mode)
    }

    pub(crate) fn send_body(&self, message: &'static str, body: Body, mode: Mode) -> Sent {
        self.node.check_not_forked().map_err(Failure::ended)?;

        match body {
            Body::Wire(payload) if !self.is_local() => {
                let link = self.link()?;
                let trace = trace::context();
                link.send(
                    &self.id.name,
                    Outgoing {
                        message,
                        trace,
                        payload,
                        mode,
                    },
                )
            }
            body => {
                let inbox = self.node.mailboxes.find(self.id.name());
                inbox
                    .map_err(Failure::undelivered)?
                    .push_local(message, body, mode)
            }
        }
    }

    fn link(&self) -> Result<&Link, Failure> {
        match self.link.get_or_init(|| self.node.link_to(self.id.proc())) {
            Ok(link) => Ok(link),
            Err(cause) => Err(Failure::ended(cause.clone())),
        }
    }

    /// Takes a send back. True if the message will never be handled.
    pub(crate) fn withdraw(&self, ticket: u64) -> bool {
        if self.node.check_not_forked().is_err() {
            return false;
        }

        let name = self.id.name();
        if let Some(link) = self.link.get() {
            return link.as_ref().is_ok_and(|link| link.withdraw(name, ticket));
        }

        let inbox = self.node.mailboxes.find(name);
        inbox.is_ok_and(|inbox| inbox.withdraw(None, ticket))
    }
}
