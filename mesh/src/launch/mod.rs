//! Joins the processes that a cluster's own launcher started into one mesh.
//!
//! Each process reads its rank from the [environment], and works out the [rendezvous]: a port on
//! rank 0's host. Rank 0 runs a [registry] there. Every rank then [joins](mod@join) by sending that
//! its id, and is answered with all ids once all have come.

mod ancestry;
mod environment;
mod join;
mod own_address;
mod registry;
mod rendezvous;

pub(crate) use self::{
    ancestry::launcher_pid,
    environment::Launcher,
    join::{join, lead_or_follow},
    own_address::learn as learn_own_address,
    rendezvous::Rendezvous,
};
