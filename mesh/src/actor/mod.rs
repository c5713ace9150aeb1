//! The typed layer: actix actors behind mailboxes, and addresses that reach them.

mod addr;
mod binding;
mod panic;
mod port;
mod pump;
mod recipient;
mod remote;
mod request;
mod thread;

pub(crate) use self::{
    addr::Target,
    binding::current_node,
    pump::export,
    remote::envelope,
    thread::{end_of_this_threads_actor, start_on_thread},
};
pub use self::{
    addr::{Ended, RemoteAddr},
    port::{Port, PortReceiver},
    pump::{Attach, Routes},
    remote::{Accepts, RemoteActor, RemoteMessage},
    request::Request,
};
