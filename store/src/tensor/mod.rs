//! Memory with a dtype and a shape, alone and in state dicts.

mod copy;
mod expose;
mod state_dict;
mod view;

pub(crate) use self::{
    copy::PIECE_BYTES,
    expose::{expose_all, expose_all_unversioned},
    state_dict::{DistinctTensors, Schema},
};
pub use self::{
    state_dict::{StateDict, copy_of},
    view::Tensor,
};
