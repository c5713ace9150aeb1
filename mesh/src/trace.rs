//! Carries a sender's tracing span to the handler in another proc.

use tracing::Span;

use crate::{ProcId, link::MailHeader};

/// What to send along: the name and id of the current span. Empty, and free, outside any span.
pub(crate) fn context() -> String {
    let span = Span::current();
    match (span.metadata(), span.id()) {
        (Some(metadata), Some(id)) => format!("{}#{}", metadata.name(), id.into_u64()),
        _ => String::new(),
    }
}

/// The span to handle a message in, if its sender was in one.
pub(crate) fn span(header: &MailHeader<'_>, from: ProcId) -> Option<Box<Span>> {
    if header.trace.is_empty() {
        return None;
    }

    let span = tracing::info_span!(
        parent: None,
        "handle",
        actor = header.actor,
        msg = header.message,
        %from,
        caller = header.trace,
    );
    Some(Box::new(span))
}
