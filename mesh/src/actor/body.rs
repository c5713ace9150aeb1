//! Turns the untyped body of a message or a reply back into its value.

use std::marker::PhantomData;

use serde::de::DeserializeOwned;

use crate::{
    Fault,
    codec::{Envelope, Form},
    link::Body,
};

/// A value that stays in its proc. It has no envelope, so its type names its receiver's, `A`.
struct Local<A, T> {
    value: T,
    receiver: PhantomData<fn() -> A>,
}

/// The body of a message for an `A` in this proc.
#[inline]
pub(super) fn local<A: 'static, T: Send + 'static>(value: T) -> Body {
    Body::Value(Box::new(Local::<A, T> {
        value,
        receiver: PhantomData,
    }))
}

/// Opens what was sent to an `A`. Gives the form that a serialized reply must take too.
pub(super) fn open<A: 'static, T: DeserializeOwned + 'static>(
    body: Body,
    envelope: Envelope,
) -> Result<(T, Form), Fault> {
    match body {
        Body::Wire(payload) => envelope.open(&payload),
        Body::Value(value) => match value.downcast::<Local<A, T>>() {
            Ok(local) => Ok((local.value, Form::Compact)),
            Err(_) => Err(envelope.wrong_actor(None)),
        },
    }
}

pub(crate) fn open_reply<R: DeserializeOwned + 'static>(
    body: Body,
    form: Form,
) -> Result<R, Fault> {
    match body {
        Body::Wire(payload) => form.decode(&payload),
        Body::Value(value) => match value.downcast() {
            Ok(value) => Ok(*value),
            Err(_) => Err(Fault::NoHandler),
        },
    }
}
