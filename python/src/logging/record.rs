//! One event, as values that any thread can hold.

use std::{
    fmt::{self, Write},
    time::{SystemTime, UNIX_EPOCH},
};

use pyo3::prelude::*;
use tracing::{
    Metadata,
    field::{Field, Visit},
};
use tracing_subscriber::fmt::{format::Writer, time::FormatTime};

use super::{
    actor::Actor,
    levels::{self, LOGGERS},
};

#[derive(Clone, IntoPyObject)]
enum Value {
    Bool(bool),
    Integer(i128),
    Float(f64),
    Text(String),
}

/// The fields of an event or of a span, in their order.
#[derive(Clone, Default)]
pub(super) struct Fields {
    message: String,
    named: Vec<(&'static str, Value)>,
}

impl Fields {
    fn set(&mut self, field: &Field, value: Value) {
        self.named.retain(|(name, _)| *name != field.name());
        self.named.push((field.name(), value));
    }

    /// Adds those of an enclosing span's that it lacks.
    pub fn inherit(&mut self, span: &Self) {
        for (name, value) in &span.named {
            if self.named.iter().all(|(own, _)| own != name) {
                self.named.push((name, value.clone()));
            }
        }
    }

    /// The message and then `name=value` pairs, with nothing that could pass for another record.
    fn to_text(&self) -> String {
        let lines = self.message.lines().map(escaped);
        let mut text = Vec::from_iter(lines).join("\n  ");

        for (name, value) in &self.named {
            let _ = match value {
                Value::Bool(value) => write!(text, " {name}={value}"),
                Value::Integer(value) => write!(text, " {name}={value}"),
                Value::Float(value) => write!(text, " {name}={value}"),
                Value::Text(value) => write!(text, " {name}={}", escaped(value)),
            };
        }
        text
    }
}

fn escaped(text: &str) -> String {
    let mut shown = String::new();
    for character in text.chars() {
        if character.is_control() {
            shown.extend(character.escape_debug());
        } else {
            shown.push(character);
        }
    }
    shown
}

impl Visit for Fields {
    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field, Value::Bool(value));
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field, Value::Integer(value.into()));
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field, Value::Integer(value.into()));
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.set(field, Value::Float(value));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let text = format!("{value:?}");
        match field.name() {
            "message" => self.message = text,
            _ => self.set(field, Value::Text(text)),
        }
    }
}

/// It reaches Python as a dict.
#[derive(IntoPyObject)]
pub(super) struct Record {
    logger: &'static str,
    pub level: i64,
    /// In seconds since 1970.
    created: f64,
    file: &'static str,
    line: u32,
    actor: Option<Actor>,
    /// What goes before the text on stderr.
    heading: String,
    text: String,
    fields: Vec<(&'static str, Value)>,
    pub is_on_stderr: bool,
}

impl Record {
    pub fn new(event: &'static Metadata<'static>, fields: Fields, actor: Option<Actor>) -> Self {
        let mut heading = String::new();
        let _ = tracing_subscriber::fmt::time().format_time(&mut Writer::new(&mut heading));
        let _ = write!(heading, " {:>5} {}: ", event.level(), event.target());
        if let Some((name, rank)) = &actor {
            let _ = write!(heading, "actor {name:?} of rank {rank}: ");
        }

        let now = SystemTime::now().duration_since(UNIX_EPOCH);
        Self {
            logger: LOGGERS[levels::logger_of(event)].0,
            level: levels::number(*event.level()),
            created: now.unwrap_or_default().as_secs_f64(),
            file: event.file().unwrap_or_default(),
            line: event.line().unwrap_or_default(),
            actor,
            heading,
            text: fields.to_text(),
            fields: fields.named,
            is_on_stderr: false,
        }
    }

    /// About the bytes that it takes. The fields are in the text once more.
    pub fn size(&self) -> usize {
        let fields = size_of_val(&self.fields[..]);
        size_of::<Self>() + self.heading.len() + 2 * self.text.len() + fields
    }

    /// It takes no lock, since a fork may have inherited that of Rust's stderr.
    pub fn write_to_stderr(&mut self) {
        let line = format!("{}{}\n", self.heading, self.text);
        self.is_on_stderr = true;

        let mut rest = line.as_bytes();
        let write =
            |bytes| rustix::io::retry_on_intr(|| rustix::io::write(std::io::stderr(), bytes));
        while let Ok(written @ 1..) = write(rest) {
            rest = &rest[written..];
        }
    }
}
