//! What one pull leaves for the next. It serves for as long as both sides keep their names and
//! layouts.

use std::sync::Arc;

use super::{
    patch::{DeltaBase, Patches},
    request::Destination,
    route::{Route, Terms},
    source::Source,
};
use crate::{error::Result, worker::Worker};

pub(super) struct Plan {
    pub route: Arc<Route>,
    /// Empty unless a publisher offers deltas.
    pub patches: Patches,
    /// What the last pull left in its destination, if it succeeded and deltas are on offer.
    pub base: Option<DeltaBase>,
    /// It was made without the trainer, and so without knowing where that is.
    is_provisional: bool,
}

impl Plan {
    /// The `last` plan if it still fits, or else a new one, which takes its place. `None` if a rank
    /// has lost the version meanwhile.
    pub async fn reuse_or_make<'a>(
        last: &'a mut Option<Self>,
        worker: &Worker,
        dest: &Destination,
        source: &Source,
        terms: impl FnOnce() -> Terms,
    ) -> Result<Option<&'a mut Self>> {
        let is_provisional = matches!(source, Source::Holders(_));
        let manifest_ids = source.manifest_ids();

        last.take_if(|plan| {
            plan.is_provisional != is_provisional || !plan.route.fits(&manifest_ids, &dest.tensors)
        });
        if let Some(plan) = last {
            return Ok(Some(plan));
        }

        let Some(manifests) = source.manifests().await? else {
            return Ok(None);
        };

        let schema = dest.tensors.schema();
        let terms = terms();
        let make_plan = move || {
            let route = Route::plan(schema, manifests, terms)?;
            Ok(Self {
                patches: Patches::plan(&route),
                route: Arc::new(route),
                base: None,
                is_provisional,
            })
        };

        let plan = worker.compute(make_plan).await?;
        Ok(Some(last.insert(plan)))
    }
}
