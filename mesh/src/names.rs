//! The names by which builds know each other's actors and messages.

use std::collections::HashSet;

use actix_mesh_runtime::PerProcess;
use parking_lot::Mutex;

/// An actor type's name on the wire: its path, without crates' names, since two programs are two
/// crates.
pub fn actor_name<A>() -> String {
    without_crates(std::any::type_name::<A>())
}

pub(crate) fn without_crates(type_name: &str) -> String {
    // Generic arguments are paths of their own.
    let paths = type_name.split_inclusive(['<', '>', '(', ')', '[', ']', ',', ';', '&', ' ']);
    paths
        .map(|path| path.split_once("::").map_or(path, |(_, within)| within))
        .collect()
}

/// The same text, kept for good, since links take a message's name to be a constant. Each name that
/// a `remote!` lists is kept once.
pub(crate) fn intern(name: &str) -> &'static str {
    static NAMES: PerProcess<Mutex<HashSet<&'static str>>> = PerProcess::new();

    let mut names = NAMES.get_or_init(Mutex::default).lock();
    if let Some(known) = names.get(name) {
        return known;
    }

    let kept: &'static str = String::from(name).leak();
    names.insert(kept);
    kept
}

/// Whether two names are equal but for their spaces.
///
/// Compilers differ in how they space the types that `remote!` turns into text.
pub(crate) const fn is_same_name(first: &str, second: &str) -> bool {
    let mut first = first.as_bytes();
    let mut second = second.as_bytes();

    loop {
        match (first.trim_ascii_start(), second.trim_ascii_start()) {
            ([], []) => return true,
            ([a, first_rest @ ..], [b, second_rest @ ..]) if *a == *b => {
                first = first_rest;
                second = second_rest;
            }
            _ => return false,
        }
    }
}

/// Whether `name` stands for just one of an actor's messages, and for none of the mesh's own.
pub const fn is_unique(name: &str, mut all: &[&str]) -> bool {
    let mut count = 0;
    while let [other, rest @ ..] = all {
        count += is_same_name(name, other) as usize;
        all = rest;
    }

    count == 1 && !matches!(name.as_bytes().trim_ascii_start(), [b'$', ..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_actor_is_named_by_its_path_in_its_crate() {
        for (type_name, expected) in [
            ("server::Worker", "Worker"),
            ("server::train::Worker", "train::Worker"),
            (
                "a::Pool<b::jobs::Job, (u8, a::Tag)>",
                "Pool<jobs::Job, (u8, Tag)>",
            ),
        ] {
            assert_eq!(without_crates(type_name), expected);
        }
    }

    #[test]
    fn names_collide_whatever_their_spacing() {
        assert!(is_unique("Add", &["Add", "Added", "Ad"]));
        assert!(!is_unique("a::Reset", &["a::Reset", "a :: Reset"]));
        assert!(!is_unique("$stop", &["$stop"]));
    }
}
