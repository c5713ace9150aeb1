//! Joins the processes that a cluster's own launcher started into one mesh.

mod ancestry;
mod environment;
mod own_address;
mod registry;
mod rendezvous;

pub(crate) use self::{
    ancestry::launcher_pid,
    environment::Launcher,
    own_address::learn as learn_own_address,
    rendezvous::{Rendezvous, lead_or_follow, meet},
};
