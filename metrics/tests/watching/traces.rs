//! A subscriber that keeps each event, with the spans that it is in.

use std::{collections::BTreeMap, fmt, sync::Mutex};

use tracing::{
    Event, Id, Subscriber,
    field::{Field, Visit},
    span::{Attributes, Record},
};
use tracing_subscriber::{Layer, layer::Context, prelude::*, registry::LookupSpan};

#[derive(Debug, Clone, Default)]
pub struct Fields(BTreeMap<&'static str, String>);

impl Fields {
    /// The values of these fields. One that is missing is empty.
    pub fn of<const N: usize>(&self, names: [&str; N]) -> [&str; N] {
        names.map(|name| self.0.get(name).map_or("", String::as_str))
    }
}

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name(), value.to_owned());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.0.insert(field.name(), format!("{value:?}"));
    }
}

/// Each with the names of its spans, as in `test/pull/transfer`, and the innermost one's fields.
static EVENTS: Mutex<Vec<(String, Fields, Fields)>> = Mutex::new(Vec::new());

struct Keep;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Keep {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, ctx: Context<'_, S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        ctx.span(id).unwrap().extensions_mut().insert(fields);
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, ctx: Context<'_, S>) {
        let span = ctx.span(id).unwrap();
        values.record(span.extensions_mut().get_mut::<Fields>().unwrap());
    }

    fn on_event(&self, event: &Event<'_>, ctx: Context<'_, S>) {
        let Some(span) = ctx.event_span(event) else {
            return;
        };
        let names = Vec::from_iter(span.scope().from_root().map(|span| span.name()));
        let of_span = span.extensions().get::<Fields>().unwrap().clone();

        let mut fields = Fields::default();
        event.record(&mut fields);
        EVENTS
            .lock()
            .unwrap()
            .push((names.join("/"), fields, of_span));
    }
}

pub fn listen() {
    let _already_set = tracing_subscriber::registry().with(Keep).try_init();
}

/// The closing events of the spans at `path`. Each must say what its span does.
pub fn ended(path: &str) -> Vec<Fields> {
    let events = EVENTS.lock().unwrap().clone();

    let mut found = Vec::new();
    for (at, event, span) in events {
        if at == path && event.of(["message"])[0].ends_with(" ended") {
            let shared = ["bytes", "transport", "path", "seconds", "feed", "key", "op"];
            assert_eq!(event.of(shared), span.of(shared));
            assert!(event.of(["seconds"])[0].parse::<f64>().unwrap() > 0.0);
            found.push(event);
        }
    }
    found
}
