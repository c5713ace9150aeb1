//! Both forms against any bytes. `integration/fuzz` picks them; the test here takes seeded ones.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize, de::IgnoredAny};

use super::{Envelope, Form};

#[derive(Debug, Serialize, Deserialize)]
struct Id(u16);

#[derive(Debug, Serialize, Deserialize)]
struct Marker;

#[derive(Debug, Serialize, Deserialize)]
struct Pair(i8, char);

/// Has every part of serde's model.
#[derive(Debug, Serialize, Deserialize)]
enum Any {
    Unit,
    Numbers(u8, u32, u64, u128, i16, i32, i64, i128, f32, f64),
    Named(Id, Marker, Pair),
    Text(String, Bytes, (bool, ())),
    Maybe(Option<Box<Any>>),
    List(Vec<Any>),
    Map(BTreeMap<u8, Any>),
    Fields {
        first: Box<Any>,
        #[serde(default)]
        second: u8,
    },
}

fn envelope() -> Envelope {
    Envelope::message::<Any, Any>(|| "Any")
}

/// Panics if a reader does, or if what it took doesn't survive being sent again in each form.
pub fn values(input: &[u8]) {
    let _ = Form::Described.decode::<IgnoredAny>(input);
    let read = [
        Form::Compact.decode::<Any>(input),
        Form::Described.decode::<Any>(input),
        envelope().open(input).map(|(value, _)| value),
    ];

    for value in read.into_iter().flatten() {
        for form in [Form::Compact, Form::Described] {
            let sealed = envelope().seal(form, &value).unwrap();
            let (again, found) = envelope().open::<Any>(&sealed).unwrap();
            assert_eq!(found, form);
            assert_eq!(envelope().seal(form, &again).unwrap(), sealed);
        }
    }
}

#[test]
fn damaged_values_are_read_or_refused() {
    let sample = Any::List(vec![
        Any::Numbers(1, 2, 3, 4, -5, -6, -7, -8, 0.5, f64::NAN),
        Any::Named(Id(1), Marker, Pair(-1, 'é')),
        Any::Text("hi".into(), Bytes::from_static(b"\xff"), (true, ())),
        Any::Map([(1, Any::Maybe(None))].into()),
        Any::Fields {
            first: Any::Maybe(Some(Any::Unit.into())).into(),
            second: 2,
        },
    ]);
    let mut random = fastrand::Rng::with_seed(1);
    for form in [Form::Compact, Form::Described] {
        let whole = form.encode(&sample).unwrap();
        assert!(form.decode::<Any>(&whole).is_ok());
        for _ in 0..5000 {
            let mut input = whole.to_vec();
            for _ in 0..random.usize(..3) {
                let at = random.usize(..input.len());
                input[at] = random.u8(..);
            }
            values(&input);
        }
    }
}
