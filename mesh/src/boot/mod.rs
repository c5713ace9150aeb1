//! Brings a proc up from settings that are all settled, whether by a builder or by its owner.

mod command;
mod config;
mod start;

pub(crate) use self::{
    command::{Command, Rerun},
    config::{Config, Program},
    start::boot,
};
