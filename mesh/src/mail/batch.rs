//! Like messages that came in one read. They enter their mailbox together, under one lock and with one wake.

use std::sync::Arc;

use super::{Inbox, Mail};

/// More would keep the actor waiting, and push the first out of the cache.
const MOST: usize = 512;

/// Dropping it delivers what it holds.
#[derive(Default)]
pub(crate) struct Batch {
    to: Option<(Arc<Inbox>, &'static str)>,
    mail: Vec<Mail>,
}

impl Batch {
    /// Delivers one message now, and gets ready for more like it.
    pub fn begin(&mut self, inbox: Arc<Inbox>, message: &str, mail: Mail) {
        inbox.push(message, [mail]);
        self.to = inbox.own_name_for(message).map(|message| (inbox, message));
    }

    #[inline]
    pub fn are_like(&self, actor: &str, message: &str) -> bool {
        self.to
            .as_ref()
            .is_some_and(|(inbox, known)| *known == message && inbox.id.name() == actor)
    }

    /// For a message that is like the others.
    #[inline]
    pub fn add(&mut self, mail: Mail) {
        self.mail.push(mail);
        if self.mail.len() == MOST {
            self.deliver();
        }
    }

    pub fn deliver(&mut self) {
        if let Some((inbox, message)) = self.to.as_ref().filter(|_| !self.mail.is_empty()) {
            inbox.push(message, self.mail.drain(..));
        }
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.deliver();
    }
}
