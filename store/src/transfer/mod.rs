//! Brings remote shards into local tensors: plan once, then read as often as needed.

mod plan;
mod reader;

pub(crate) use self::{
    plan::{Move, Share, share_out},
    reader::{Reader, Staged, Traffic},
};
