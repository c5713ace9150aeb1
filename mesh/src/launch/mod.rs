//! Joins the processes that a cluster's own launcher started into one mesh.
//!
//! Each process reads its rank from the [environment], and works out the [rendezvous]: a port on
//! rank 0's host. Rank 0 runs a [registry] there. Every rank then [joins](mod@join) by sending that
//! its id, and is answered with all ids once all have come. It keeps its [membership] from then
//! on, through restarts of the others.

mod ancestry;
mod environment;
mod join;
mod membership;
mod own_address;
mod registry;
mod rendezvous;

pub use self::environment::JobRank;
pub(crate) use self::{
    ancestry::launcher_pid,
    environment::{Launcher, is_rank_variable},
    join::{join, lead_or_follow},
    membership::Membership,
    own_address::learn as learn_own_address,
    rendezvous::Rendezvous,
};
