//! Makes a record of each event, with the fields and the actor of the spans that it is in.

use std::sync::Arc;

use tracing::{Event, Metadata, Subscriber, level_filters::LevelFilter, span};
use tracing_subscriber::{Layer, layer::Context, registry::LookupSpan};

use super::{
    actor::{self, Actor},
    levels, queue,
    record::{Fields, Record},
};

pub(super) struct ToPython;

/// What is kept with a span.
struct Kept {
    fields: Fields,
    /// The one on whose thread it began. The work may end on any other.
    actor: Option<Arc<Actor>>,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for ToPython {
    fn enabled(&self, event: &Metadata<'_>, _: Context<'_, S>) -> bool {
        levels::is_for_python(event) || levels::is_for_stderr(event)
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(levels::most_verbose())
    }

    fn on_new_span(&self, values: &span::Attributes<'_>, id: &span::Id, spans: Context<'_, S>) {
        let mut kept = Kept {
            fields: Fields::default(),
            actor: actor::of_this_thread(),
        };
        values.record(&mut kept.fields);

        if let Some(span) = spans.span(id) {
            span.extensions_mut().insert(kept);
        }
    }

    fn on_record(&self, id: &span::Id, values: &span::Record<'_>, spans: Context<'_, S>) {
        if let Some(span) = spans.span(id)
            && let Some(kept) = span.extensions_mut().get_mut::<Kept>()
        {
            values.record(&mut kept.fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, spans: Context<'_, S>) {
        let mut fields = Fields::default();
        event.record(&mut fields);

        let mut actor = None;
        for span in spans.event_scope(event).into_iter().flatten() {
            if let Some(kept) = span.extensions().get::<Kept>() {
                fields.inherit(&kept.fields);
                actor = actor.or_else(|| kept.actor.clone());
            }
        }

        let kind = event.metadata();
        let actor = actor.or_else(actor::of_this_thread);
        let mut record = Record::new(kind, fields, actor.map(Arc::unwrap_or_clone));
        if levels::is_for_stderr(kind) {
            record.write_to_stderr();
        }
        if levels::is_for_python(kind) {
            queue::push(record);
        }
    }
}
