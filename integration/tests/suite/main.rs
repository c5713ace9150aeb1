//! Tests across real processes. Those with `verbs` in their names need a device, and are ignored by
//! default.

#[macro_use]
mod conformance;
mod alone;
mod builds;
mod choice;
mod cuda;
mod exhaustion;
mod field;
mod late_pages;
mod limits;
mod manager;
mod quarantine;
mod races;
mod resources;
mod verbs;
