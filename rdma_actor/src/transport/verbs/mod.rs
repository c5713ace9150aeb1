//! One-sided READ and WRITE through libibverbs.
//!
//! Set-up messages go to an actor of this transport's own, so that it needs nothing from the manager above it.

use actix_mesh::SettingError;

use super::{Context, Started};

pub(super) async fn start(context: &Context) -> Result<Started, SettingError> {
    let _ = (&context.settings.devices, context.settings.gid_index);
    let _ = (crate::Region::whole, crate::Region::attachment::<()>, crate::table::Entry::region);
    Ok(Err("this build has no verbs engine".into()))
}
