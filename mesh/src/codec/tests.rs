//! Pairs of types that differ in one way, as two builds of a program do.

use std::{any::type_name, collections::BTreeMap, fmt::Debug};

use bytes::Bytes;
use fastrand::Rng;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Envelope, Form};
use crate::Fault;

trait Value: Serialize + DeserializeOwned + Clone + PartialEq + Debug {}
impl<T: Serialize + DeserializeOwned + Clone + PartialEq + Debug> Value for T {}

macro_rules! types {
    ($($item:item)*) => {$(
        #[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
        $item
    )*};
}

types! {
    enum Holder<T> { Empty, Newtype(T), Tuple(u8, T), Fields { inner: T } }
}

fn send<S: Serialize, R: DeserializeOwned>(form: Form, value: &S) -> Result<R, Fault> {
    form.decode(&form.encode(value)?)
}

/// `expected` is what the reader must get, or a part of its refusal.
fn check<S: Value, R: Value>(sent: &S, expected: Result<R, &str>) {
    for form in [Form::Compact, Form::Described] {
        assert_eq!(send::<S, S>(form, sent).as_ref(), Ok(sent));
    }
    match (send::<S, R>(Form::Described, sent), expected) {
        (Ok(read), Ok(expected)) => assert_eq!(read, expected),
        (Err(Fault::Encoding(text)), Err(part)) => assert!(text.contains(part), "{text}"),
        (read, expected) => panic!("{sent:?} came as {read:?}, and not as {expected:?}"),
    }
}

/// Sends random values, each alone and inside every kind of container.
fn pair<S: Value, R: Value>(
    make: impl Fn(&mut Rng) -> S,
    expect: impl Fn(S) -> Result<R, &'static str>,
) {
    // Within a tuple, types must keep their names too. Serde's own have none.
    let name = |type_name: &'static str| type_name.rsplit("::").next();
    let is_positional_too = name(type_name::<S>()) == name(type_name::<R>());
    let mut random = Rng::with_seed(1);
    for _ in 0..64 {
        let sent = make(&mut random);
        let expected = expect(sent.clone());
        macro_rules! inside {
            ($($wrap:expr),*) => {$(
                check(&$wrap(sent.clone()), expected.clone().map($wrap));
            )*};
        }
        if is_positional_too {
            inside!(|value| Holder::Tuple(7, value));
        }
        inside!(
            std::convert::identity,
            Some,
            |value| vec![None, Some(value)],
            |value| BTreeMap::from([((1u8, 'k'), value)]),
            Holder::Newtype,
            |inner| vec![Holder::Empty, Holder::Fields { inner }],
            Ok::<_, String>
        );
    }
}

fn refused<S: Value, R: Value>(make: impl Fn(&mut Rng) -> S, reason: &'static str) {
    pair::<S, R>(make, |_| Err(reason));
}

#[test]
fn variants_go_by_name() {
    types! {
        enum Old { Pause, Delete(u32), Move { to: u32 } }
        enum Reordered { Move { to: u32 }, Delete(u32), Pause, Added }
        enum Changed { Pause(u32), Delete(i32), Stay { to: u32 } }
    }
    let old = |random: &mut Rng| match random.u8(..3) {
        0 => Old::Pause,
        1 => Old::Delete(random.u32(..)),
        _ => Old::Move { to: random.u32(..) },
    };
    pair(old, |old| match old {
        Old::Pause => Ok(Reordered::Pause),
        Old::Delete(id) => Ok(Reordered::Delete(id)),
        Old::Move { to } => Ok(Reordered::Move { to }),
    });
    pair::<_, Changed>(old, |old| match old {
        Old::Pause => Err("`Pause` with no fields was sent, and the reader has `Pause(_)`"),
        Old::Delete(_) => Err("::Delete, u32 was sent, and the reader has i32"),
        Old::Move { .. } => Err("unknown variant `Move`"),
    });
}

#[test]
fn fields_go_by_name() {
    types! {
        struct Old { from: u32, to: Option<u32> }
        struct Reordered { to: Option<u32>, from: u32 }
        struct Renamed { from: u32, target: Option<u32> }
        struct Aliased { from: u32, #[serde(alias = "to")] target: Option<u32> }
        struct Required { from: u32, to: Option<u32>, fee: u32 }
        struct Positional(u32, Option<u32>);
    }
    let old = |random: &mut Rng| Old {
        from: random.u32(..),
        to: random.bool().then(|| random.u32(..)),
    };
    pair(old, |Old { from, to }| Ok(Reordered { to, from }));
    pair(old, |Old { from, to }| Ok(Aliased { from, target: to }));
    refused::<_, Renamed>(old, "`to` was sent, and the reader has `target` instead");
    refused::<_, Required>(old, "`fee` was not sent");
    refused::<_, Positional>(old, "`Old {..}` was sent");
    refused::<_, Old>(
        |random| (random.u32(..), None::<u32>),
        "tuple of 2 was sent",
    );
}

#[test]
fn a_field_with_a_default_can_be_added() {
    mod old {
        types! {
            pub struct Job { pub id: u64 }
            pub struct Ping;
            pub enum Order { Stop }
        }
    }
    mod new {
        types! {
            pub struct Job {
                #[serde(default)] pub tags: Vec<super::Holder<Option<u8>>>,
                pub id: u64,
            }
            pub struct Ping { #[serde(default)] pub hops: u8 }
            pub enum Order { Stop { #[serde(default)] now: bool } }
        }
    }
    pair(
        |random| (old::Job { id: random.u64(..) }, old::Ping, old::Order::Stop),
        |(old::Job { id }, ..)| {
            let job = new::Job { tags: vec![], id };
            Ok((job, new::Ping { hops: 0 }, new::Order::Stop { now: false }))
        },
    );
    pair(
        |random| {
            let tags = vec![Holder::Tuple(1, Some(2)); random.usize(..3)];
            let job = new::Job {
                tags,
                id: random.u64(..),
            };
            (job, new::Ping { hops: 3 }, new::Order::Stop { now: true })
        },
        |(new::Job { id, .. }, ..)| Ok((old::Job { id }, old::Ping, old::Order::Stop)),
    );
}

#[test]
fn no_scalar_is_read_as_another() {
    macro_rules! each_with_each {
        ($($type:ty = $make:expr),*) => { each_with_each!(@rows [$($type),*] $($type = $make),*) };
        (@rows $all:tt $($type:ty = $make:expr),*) => {
            $(each_with_each!(@row $type = $make, $all);)*
        };
        (@row $type:ty = $make:expr, [$($other:ty),*]) => {
            for seed in 0..16 {
                let make: fn(&mut Rng) -> $type = $make;
                let sent = make(&mut Rng::with_seed(seed));
                $(assert_eq!(
                    send::<$type, $other>(Form::Described, &sent).is_ok(),
                    stringify!($type) == stringify!($other),
                    "{sent:?} as {}",
                    stringify!($other)
                );)*
            }
        };
    }
    each_with_each!(
        bool = Rng::bool,
        u8 = |random| random.u8(..2),
        u16 = |random| random.u16(..),
        u32 = |random| random.u32(..128),
        u64 = |random| random.u64(..),
        u128 = |random| random.u128(..),
        i8 = |random| random.i8(..),
        i16 = |random| random.i16(..),
        i32 = |random| random.i32(..),
        i64 = |random| random.i64(0..2),
        i128 = |random| random.i128(..),
        f32 = Rng::f32,
        f64 = Rng::f64,
        char = Rng::alphabetic,
        String = |random| random.alphabetic().into(),
        Bytes = |random| vec![random.u8(..128)].into(),
        Vec<u8> = |random| vec![random.u8(..128)],
        Option<u8> = |random| random.bool().then_some(1),
        () = |_| ()
    );
    refused::<_, u32>(Rng::f32, "f32 was sent, and the reader has u32");
}

#[test]
fn options_keep_their_depth() {
    let nested = |random: &mut Rng| random.choice([None, Some(None), Some(Some(()))]).unwrap();
    pair(nested, Ok);
    refused::<_, Option<u8>>(|_| Some(None::<u8>), "an option was sent");
}

#[test]
fn what_has_no_field_names_must_stay_in_place() {
    types! {
        struct Meters(u32);
        struct Feet(u32);
        struct Source { id: u32 }
        struct Target { id: u32 }
        enum Light { On, Off }
        enum Alarm { On, Off }
    }
    let meters = |random: &mut Rng| Meters(random.u32(..));
    pair(meters, |Meters(length)| Ok(length));
    pair(|random| random.u32(..), |length| Ok(Meters(length)));
    refused::<_, Feet>(meters, "`Meters(_)` was sent, and the reader has `Feet(_)`");
    refused::<_, (u32, Meters)>(|random| (meters(random), 1u32), "`Meters(_)` was sent");
    refused::<_, (u64, u32)>(|random| (random.u32(..), 1u64), "[0], u32 was sent");
    refused::<_, (u8, u8)>(|random| (random.u8(..), 1u8, 2u8), "tuple of 3 was sent");
    refused::<_, (Target, Source)>(
        |random| (Source { id: random.u32(..) }, Target { id: 1 }),
        "was sent, and the reader has",
    );
    refused::<_, std::ops::RangeInclusive<u8>>(|random| 0..random.u8(..), "`Range {..}` was sent");
    refused::<_, (Alarm, Light)>(|_| (Light::On, Alarm::Off), "was sent, and the reader has");
}

#[test]
fn a_swap_is_seen_when_only_one_of_the_two_is_sent() {
    types! {
        struct Credit { amount: u32 }
        struct Debit { amount: u32 }
        struct Cents(u32);
    }
    refused::<_, (Vec<Debit>, Vec<Credit>)>(
        |random| {
            (
                vec![Credit {
                    amount: random.u32(..),
                }],
                Vec::<Debit>::new(),
            )
        },
        "[0][0], `Credit {..}` was sent, and the reader has `Debit {..}`",
    );
    refused::<_, (Option<u32>, Option<Cents>)>(
        |_| (Some(Cents(1)), None::<u32>),
        "`Cents(_)` was sent",
    );
    refused::<_, (Option<Cents>, Option<u32>)>(|_| (Some(1u32), None::<Cents>), "u32 was sent");
}

#[test]
fn a_type_that_is_read_through_a_helper_is_itself_everywhere() {
    types! {
        #[serde(from = "Unchecked")] struct Range { end: u8 }
        struct Unchecked { end: u8 }
        #[serde(from = "u16")] struct Percent(u16);
    }
    impl From<Unchecked> for Range {
        fn from(Unchecked { end }: Unchecked) -> Self {
            Self { end }
        }
    }
    impl From<u16> for Percent {
        fn from(value: u16) -> Self {
            Self(value)
        }
    }
    pair(
        |random| (Some(Range { end: random.u8(..) }), Percent(random.u16(..))),
        Ok,
    );
}

#[test]
fn a_message_may_be_renamed_but_not_sent_to_another_actor() {
    types! {
        struct Add(u32);
        struct Increment(u32);
        #[serde(transparent)] struct Wrapper(Increment);
    }
    let counter = Envelope::message::<u8, Add>(|| "Counter");
    let described = counter.seal(Form::Described, &Add(7)).unwrap();
    assert_eq!(
        counter.open(&described),
        Ok((Increment(7), Form::Described))
    );

    assert!(counter.open::<Wrapper>(&described).is_err());

    let billing = Envelope::message::<u16, Add>(|| "Billing");
    let compact = counter.seal(Form::Compact, &Add(7)).unwrap();
    for (sealed, expected) in [(described, Some("Counter")), (compact, None)] {
        let fault = billing.open::<Add>(&sealed).unwrap_err();
        assert_eq!(fault, Fault::wrong_actor("Billing", expected));
    }
}

#[test]
fn a_type_never_disagrees_with_itself() {
    types! {
        enum Order {
            #[serde(skip)] #[allow(dead_code)] Local,
            Pause,
            #[serde(alias = "Drop")] Delete,
            Last,
        }
        struct Sparse { #[serde(skip_serializing_if = "Option::is_none")] limit: Option<u8> }
        struct Lopsided {
            #[serde(skip_deserializing)] id: u8,
            age: u8,
            #[serde(skip_serializing, default)] pin: u8,
        }
        #[serde(rename_all(serialize = "PascalCase"))] struct Restyled { user_id: u8 }
        #[serde(untagged)] enum Either { Number(u8) }
    }
    for form in [Form::Compact, Form::Described] {
        let orders = [Order::Pause, Order::Delete, Order::Last];
        assert_eq!(send(form, &orders), Ok(orders));

        let skipped = send::<_, Sparse>(form, &Sparse { limit: None }).unwrap_err();
        assert!(skipped.to_string().contains("`limit` was skipped"));
        assert!(
            send::<_, Lopsided>(
                form,
                &Lopsided {
                    id: 1,
                    age: 2,
                    pin: 0
                }
            )
            .is_err()
        );
        let untagged = send::<_, Either>(form, &Either::Number(1)).unwrap_err();
        assert!(untagged.to_string().contains("no fixed shape"));
    }
    let restyled = Restyled { user_id: 1 };
    assert_eq!(send(Form::Compact, &restyled), Ok(restyled));
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Tree {
    Leaf,
    Branch(Box<Tree>),
}

#[test]
fn nesting_is_bounded_in_both_forms() {
    for form in [Form::Compact, Form::Described] {
        let leaf = form.encode(&Tree::Leaf).unwrap();
        let branch = form.encode(&Tree::Branch(Tree::Leaf.into())).unwrap();
        let level = &branch[..branch.len() - leaf.len()];
        let nested = |depth| form.decode::<Tree>(&[&level.repeat(depth), &*leaf].concat());

        assert!(nested(128).is_ok());
        assert!(
            nested(1 << 20)
                .unwrap_err()
                .to_string()
                .contains("nested too deeply")
        );
    }
}

#[test]
fn the_described_form_is_pinned() {
    let value = (Holder::Fields { inner: Some(-2i16) }, "hi");
    let golden =
        b"\x92\xc7\x06\x08Holder\xc7\x06\x07Fields\x81\xa5inner\xd4\x01\0\xd1\xff\xfe\xa2hi";
    assert_eq!(&*Form::Described.encode(&value).unwrap(), golden);
}
