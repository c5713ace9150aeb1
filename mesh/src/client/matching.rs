//! Decides which of an actor's messages a client's type stands for.
//!
//! The name in `remote!` is not enough: after `use billing::Reset` it is a bare `Reset`, which a
//! client's `cache::Reset` must not match. So the paths of the two types are compared too. Where
//! they leave any doubt there is no match, and the client must name the message.

use crate::{
    mail::{Description, Listed},
    names::{is_same_name, without_crates},
};

/// A type's path, taken apart.
struct Path<'a> {
    /// From the outermost to the type's own name. There is at least one.
    segments: Vec<&'a str>,
    /// Its generic arguments.
    arguments: &'a str,
}

impl<'a> Path<'a> {
    fn parse(text: &'a str) -> Self {
        let (path, arguments) = text.split_at(text.find('<').unwrap_or(text.len()));

        let mut segments = Vec::from_iter(path.split("::").map(str::trim));
        while let ["" | "crate" | "self" | "super", _, ..] = segments[..] {
            segments.remove(0);
        }
        Self {
            segments,
            arguments,
        }
    }

    fn crate_name(&self) -> &'a str {
        self.segments[0]
    }

    fn name(&self) -> &'a str {
        self.segments[self.segments.len() - 1]
    }

    /// What is between the crate and the name.
    fn modules(&self) -> &[&'a str] {
        match &self.segments[..] {
            [_, modules @ .., _] => modules,
            _ => &[],
        }
    }

    fn has_arguments_of(&self, other: &Self) -> bool {
        without_crates(self.arguments) == without_crates(other.arguments)
    }

    /// Whether one's modules end with all of the other's.
    fn has_modules_like(&self, other: &Self) -> bool {
        self.modules().ends_with(other.modules()) || other.modules().ends_with(self.modules())
    }
}

/// The message that the type `rust_type` stands for, if there is no doubt.
pub(super) fn by_type<'a>(actor: &'a Description, rust_type: &str) -> Option<&'a Listed> {
    let ours = Path::parse(rust_type);
    let actors_crate = Path::parse(&actor.rust_type).crate_name();

    // Two programs are two crates, so a server's own types match copies in any crate. A type that
    // it takes from a library matches only a type of that library.
    let may_be_copy = |listed: &Listed| {
        let theirs = Path::parse(&listed.rust_type);
        [actors_crate, ours.crate_name()].contains(&theirs.crate_name())
            && theirs.has_arguments_of(&ours)
    };
    let is_namesake = |listed: &Listed| Path::parse(&listed.name).name() == ours.name();

    let is_exact = |listed: &&Listed| {
        let is_in_place = Path::parse(&listed.rust_type).modules() == ours.modules();
        let is_copy = is_in_place && is_namesake(listed) && may_be_copy(listed);

        // A name such as `billing::Reset` says where it is from, even if that is a crate.
        let is_named_so = ours.segments.ends_with(&Path::parse(&listed.name).segments);
        listed.rust_type == rust_type || (is_copy && is_named_so)
    };
    let mut exact = actor.messages.iter().filter(is_exact);
    if let Some(first) = exact.next() {
        return exact.next().is_none().then_some(first);
    }

    // One program may keep it in a module more, but then no other message may have its name.
    let mut namesakes = actor.messages.iter().filter(|listed| is_namesake(listed));
    let (Some(only), None) = (namesakes.next(), namesakes.next()) else {
        return None;
    };
    let fits = may_be_copy(only)
        && ours.segments.ends_with(&Path::parse(&only.name).segments)
        && ours.has_modules_like(&Path::parse(&only.rust_type));
    fits.then_some(only)
}

/// The message that is listed as `name`.
pub(super) fn by_name<'a>(actor: &'a Description, name: &str) -> Option<&'a Listed> {
    let mut messages = actor.messages.iter();
    messages.find(|listed| is_same_name(&listed.name, name))
}

/// Whether a recipient that another program made for its type `theirs` may be used for `ours`.
pub(super) fn is_counterpart(ours: &str, theirs: &str, message: &str) -> bool {
    let ours = Path::parse(ours);
    let theirs = Path::parse(theirs);
    let listed = Path::parse(message);
    let is_named_so = ours.segments.ends_with(&listed.segments);

    // If the other program's type has a name of its own, only the listed one is left to go by.
    if ours.name() != theirs.name() {
        return is_named_so && ours.has_arguments_of(&theirs);
    }

    let is_same = ours.modules() == theirs.modules();
    let is_alike = is_named_so && ours.has_modules_like(&theirs);
    (is_same || is_alike) && ours.has_arguments_of(&theirs)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The name that `ours` matches, among pairs of a name and a type.
    fn matched(ours: &str, messages: &[(&str, &str)]) -> Option<String> {
        let listed = |(name, rust_type): &(&str, &str)| Listed {
            name: (*name).to_owned(),
            rust_type: (*rust_type).to_owned(),
        };
        let actor = Description {
            name: "Shop".to_owned(),
            rust_type: "server::Shop".to_owned(),
            messages: messages.iter().map(listed).collect(),
        };
        by_type(&actor, ours).map(|listed| listed.name.clone())
    }

    #[test]
    fn the_same_type_or_a_copy_matches() {
        for (ours, name, theirs) in [
            ("api::Add", "Add", "api::Add"),
            ("api::Add", "Increment", "api::Add"),
            ("client::Add", "Add", "server::Add"),
            ("client::api::Add", "Add", "server::Add"),
            ("client::Add", "Add", "server::api::Add"),
            (
                "client::api::Add",
                "crate :: api :: Add",
                "server::api::Add",
            ),
            ("client::Increment", "Increment", "server::Add"),
            ("client::Put<client::A>", "Put<A>", "server::Put<server::A>"),
        ] {
            assert_eq!(matched(ours, &[(name, theirs)]).as_deref(), Some(name));
        }
    }

    #[test]
    fn a_type_from_elsewhere_does_not() {
        for (ours, name, theirs) in [
            (
                "c::cache::Reset",
                "billing::Reset",
                "server::billing::Reset",
            ),
            ("c::cache::Reset", "Reset", "server::billing::Reset"),
            ("c::Reset", "billing::Reset", "server::billing::Reset"),
            ("cache::Reset", "Reset", "billing::Reset"),
            ("cache::Reset", "server::Reset", "server::Reset"),
            ("c::Put<u8>", "Put<u32>", "server::Put<u32>"),
            ("c::Preset", "Reset", "server::Reset"),
        ] {
            assert_eq!(matched(ours, &[(name, theirs)]), None, "{ours} {theirs}");
        }
    }

    #[test]
    fn among_namesakes_only_the_very_path_matches() {
        let both = [
            ("Reset", "server::Reset"),
            ("cache::Reset", "server::cache::Reset"),
        ];
        assert_eq!(matched("c::Reset", &both).unwrap(), "Reset");
        assert_eq!(matched("c::cache::Reset", &both).unwrap(), "cache::Reset");
        assert_eq!(matched("c::billing::Reset", &both), None);

        let traded = [("Old", "api::Add"), ("Add", "api::NewAdd")];
        assert_eq!(matched("api::Add", &traded), None);
    }

    #[test]
    fn a_recipient_keeps_to_its_message_in_another_program() {
        assert!(is_counterpart("b::Add", "a::api::Add", "Add"));
        assert!(is_counterpart("b::Wipe", "a::Wipe", "cache::Reset"));
        assert!(is_counterpart("b::cache::Reset", "a::Wipe", "cache::Reset"));
        assert!(!is_counterpart(
            "b::cache::Reset",
            "a::bill::Reset",
            "Reset"
        ));
        assert!(!is_counterpart("b::Sub", "a::Add", "Add"));
    }
}
