//! Tests across real processes. Those with `verbs` in their names need a device, and are ignored by default.

#[macro_use]
mod conformance;
mod choice;
mod cuda;
mod late_pages;
mod manager;
mod resources;
mod verbs;
