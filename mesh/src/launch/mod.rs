//! Joins the processes that a cluster's own launcher started into one mesh.

mod environment;
mod meeting;
mod roll_call;

pub(crate) use self::{
    environment::Launcher,
    meeting::{Meeting, lead_or_follow, meet},
};
