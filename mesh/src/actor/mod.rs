//! The typed layer: actix actors behind mailboxes, and addresses that reach them.
//!
//! On the way out, a [`RemoteAddr`] hands a message to its [target], which serializes it for a
//! link or puts it straight into a local mailbox. The sender gets a [`Request`] to await.
//!
//! On the way in, a [pump] takes mail from the mailbox, and [dispatch] opens each message, calls
//! its handler and sends the reply. [`remote!`](crate::remote!) lists the handlers.

mod addr;
mod binding;
mod body;
mod dispatch;
mod panic;
mod port;
mod pump;
mod recipient;
mod remote;
mod request;
mod target;
mod thread;

pub use self::{
    addr::{Ended, RemoteAddr},
    port::{Port, PortReceiver},
    pump::Attach,
    remote::{Accepts, RemoteActor, RemoteMessage, Routes},
    request::Request,
};
pub(crate) use self::{
    binding::{Binding, current_node},
    body::open_reply,
    pump::Ownership,
    recipient::{Destination, start_proxy},
    remote::{envelope, export},
    target::Target,
    thread::{end_of_this_threads_actor, start_on_thread},
};
