//! Like messages that came in one read. They enter their mailbox together, under one lock and with
//! one wake.

use std::sync::Arc;

use super::inbox::{Inbox, Mail};

/// More would keep the actor waiting, and push the first out of the cache.
const MAX_BATCH: usize = 512;

/// What the messages of a batch have in common.
struct Destination {
    inbox: Arc<Inbox>,
    message: &'static str,
}

/// Dropping it delivers what it holds.
#[derive(Default)]
pub(crate) struct Batch {
    to: Option<Destination>,
    mail: Vec<Mail>,
}

impl Batch {
    /// Delivers one message now, and gets ready for more like it. The batch must be empty.
    pub fn begin(&mut self, inbox: Arc<Inbox>, message: &str, mail: Mail) {
        inbox.push_remote(message, [mail]);

        let own_name = inbox.interface.own_name_for(message);
        self.to = own_name.map(|message| Destination { inbox, message });
    }

    /// Whether such a message is like the others.
    #[inline]
    pub fn takes(&self, actor: &str, message: &str) -> bool {
        self.to
            .as_ref()
            .is_some_and(|to| to.message == message && to.inbox.id.name() == actor)
    }

    /// Adds a message that it [takes](Self::takes).
    #[inline]
    pub fn add(&mut self, mail: Mail) {
        self.mail.push(mail);
        if self.mail.len() == MAX_BATCH {
            self.deliver();
        }
    }

    pub fn deliver(&mut self) {
        if let Some(to) = &self.to
            && !self.mail.is_empty()
        {
            to.inbox.push_remote(to.message, self.mail.drain(..));
        }
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.deliver();
    }
}
