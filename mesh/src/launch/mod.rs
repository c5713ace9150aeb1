//! Joins the processes that a cluster's own launcher started into one mesh.

mod ancestry;
mod environment;
mod meeting;
mod own_address;
mod roll_call;

pub(crate) use self::{
    ancestry::launcher_pid,
    environment::Launcher,
    meeting::{Meeting, lead_or_follow, meet},
    own_address::learn as learn_own_address,
};
