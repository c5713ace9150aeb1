//! Which published name each of a subscriber's names stands for.
//!
//! Wrappers such as DDP, `torch.compile` and PEFT add words to a model's names, often on one side
//! only. So names are compared either all as they are, or all without those words, whichever finds
//! more. Choosing name by name could take one layer's weights for another's.

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::{
    error::{Error, MissingName, Result},
    tensor::name_of,
};

/// These are put in wherever a module is wrapped.
const INNER_WRAPPERS: [&str; 3] = [
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
];
/// A model may have such a child of its own, so each counts only if every name starts with its
/// first word. Some kinds of adapter have tensors beside PEFT's `model`.
const OUTER_WRAPPERS: [(&str, &str); 2] =
    [("module.", "module."), ("base_model.", "base_model.model.")];
/// Where PEFT keeps the weights of a layer that has adapters.
const BASE_LAYERS: [&str; 3] = ["base_layer", "original_module", "token_adapter"];

const SUGGESTIONS: usize = 3;
/// Comparing two names takes the product of their lengths.
const LONGEST_COMPARED: usize = 256;

/// Where a subscriber's tensors are among the published parts.
pub(super) struct Resolved {
    /// For each tensor, the indices of the parts that have its name.
    pub candidates: Vec<Vec<usize>>,
    /// The published names that no tensor takes, in order.
    pub untaken: Vec<String>,
    pub untied: Vec<Untied>,
}

/// Two names of one of the subscriber's tensors, which are published apart.
pub(super) struct Untied {
    pub names: [String; 2],
    /// The indices of each one's parts.
    pub parts: [Vec<usize>; 2],
}

/// `tensors` has the keys of each of a subscriber's tensors, and `parts` the names of each part.
pub(super) fn resolve(tensors: &[Vec<String>], parts: &[&[String]]) -> Result<Resolved> {
    let mut parts_by_name: HashMap<&str, Vec<usize>> = HashMap::new();
    for (index, names) in parts.iter().enumerate() {
        for name in *names {
            parts_by_name.entry(name).or_default().push(index);
        }
    }
    let published: Vec<_> = parts_by_name.keys().copied().collect();

    let own: BTreeSet<_> = tensors.iter().flatten().map(|key| name_of(key)).collect();
    let own = Vec::from_iter(own);
    let matches: HashMap<_, _> = own
        .iter()
        .copied()
        .zip(match_names(&own, &published))
        .collect();

    check_adapters_merged(&own, &matches, &published)?;

    let mut candidates = Vec::new();
    let mut untied = Vec::new();
    let mut is_taken = vec![false; parts.len()];
    for keys in tensors {
        let names = keys.iter().map(|key| name_of(key));
        let mut found = names.filter_map(|name| Some((name, &parts_by_name[matches[name]?])));

        // One published name is enough. Any others must have the same values.
        let Some((name, parts)) = found.next() else {
            return Err(Error::MissingKey(missing(name_of(&keys[0]), &published)));
        };
        for (other, others) in found.filter(|(_, others)| *others != parts) {
            untied.push(Untied {
                names: [name, other].map(str::to_owned),
                parts: [parts.clone(), others.clone()],
            });
            for part in others {
                is_taken[*part] = true;
            }
        }

        for part in parts {
            is_taken[*part] = true;
        }
        candidates.push(parts.clone());
    }

    let has_taken_part = |name: &&str| parts_by_name[name].iter().any(|part| is_taken[*part]);
    let (taken, mut untaken): (Vec<_>, Vec<_>) = published.into_iter().partition(has_taken_part);
    drop_other_forms(&mut untaken, &taken);
    untaken.sort_unstable();

    Ok(Resolved {
        candidates,
        untaken: untaken.into_iter().map(str::to_owned).collect(),
        untied,
    })
}

/// Fails if a name is missing because its layer is published only with its adapters apart. If that
/// name is tied to another, it would otherwise get the base weights.
fn check_adapters_merged(
    own: &[&str],
    matches: &HashMap<&str, Option<&str>>,
    published: &[&str],
) -> Result<()> {
    if matches.values().all(Option::is_some) {
        return Ok(());
    }

    let mut base_layers = HashMap::new();
    for (plain, name) in unwrapped(published).iter().zip(published) {
        let merged = without(plain, &BASE_LAYERS);
        if merged != *plain {
            base_layers.insert(merged, name);
        }
    }

    for (plain, name) in unwrapped(own).iter().zip(own) {
        if let (None, Some(base)) = (matches[name], base_layers.get(plain)) {
            let reason = format!(
                "it is published only as {base:?}, without its adapters. Give the publisher the \
                 PEFT model itself and adapters=\"merged\", which merges them or says why it can't"
            );
            return Err(Error::mismatch(name, reason));
        }
    }
    Ok(())
}

/// For each of the names that a subscriber has, the `published` name that it takes, if any. Neither
/// list may have a name twice.
///
/// ```
/// # use actix_tensor_store::match_names;
/// let found = match_names(&["fc.bias", "gain"], &["module._orig_mod.fc.bias"]);
/// assert_eq!(found, [Some("module._orig_mod.fc.bias"), None]);
/// ```
pub fn match_names<'a>(own: &[&str], published: &[&'a str]) -> Vec<Option<&'a str>> {
    let count = |matches: &[Option<&str>]| matches.iter().flatten().count();

    let known: HashSet<&'a str> = published.iter().copied().collect();
    let exact: Vec<_> = own.iter().map(|name| known.get(*name).copied()).collect();
    if count(&exact) == own.len() {
        return exact;
    }

    let loose = match_unwrapped(own, published);
    if count(&loose) > count(&exact) {
        loose
    } else {
        exact
    }
}

fn match_unwrapped<'a>(own: &[&str], published: &[&'a str]) -> Vec<Option<&'a str>> {
    // Where two names become one, that stands for neither.
    let mut by_plain_name = HashMap::new();
    for (plain, name) in unwrapped(published).into_iter().zip(published) {
        let entry = by_plain_name.entry(plain);
        entry.and_modify(|name| *name = None).or_insert(Some(*name));
    }

    // A base layer may take a plain layer's weights. The reverse would lose the adapters.
    let find = |plain: String| {
        let found = by_plain_name.get(&plain);
        *found.or_else(|| by_plain_name.get(&without(&plain, &BASE_LAYERS)))?
    };
    unwrapped(own).into_iter().map(find).collect()
}

/// For each of the `published` names, that which a model with no wrapper and no adapters has for it.
/// It is `None` for the parts of a layer that is also published merged.
///
/// ```
/// # use actix_tensor_store::plain_names;
/// let found = plain_names(&["module.q.weight", "module.q.base_layer.weight"]);
/// assert_eq!(found, [Some("q.weight".to_owned()), None]);
/// ```
pub fn plain_names(published: &[&str]) -> Vec<Option<String>> {
    let adapted = adapted_layers(published.iter().copied());
    let forms = published.iter().filter_map(|name| form_of(name, &adapted));
    let forms: HashSet<_> = forms.collect();

    let plain = unwrapped(published);
    let mut counts: HashMap<&str, usize> = HashMap::new();
    for name in &plain {
        *counts.entry(name).or_default() += 1;
    }

    let name_for = |(name, plain): (&&str, &String)| match form_of(name, &adapted) {
        Some((layer, Form::Parts)) if forms.contains(&(layer, Form::Merged)) => None,
        // Where two names would become one, both stay as they are.
        _ if counts[plain.as_str()] > 1 => Some(name.to_string()),
        _ => Some(plain.clone()),
    };
    published.iter().zip(&plain).map(name_for).collect()
}

fn unwrapped(names: &[&str]) -> Vec<String> {
    let without_inner = |name: &&str| without(name, &INNER_WRAPPERS);
    let mut names: Vec<_> = names.iter().map(without_inner).collect();

    let wraps = |(first_word, prefix): (&str, &str), names: &[String]| {
        names.iter().all(|name| name.starts_with(first_word))
            && names.iter().any(|name| name.starts_with(prefix))
    };
    while let Some((_, prefix)) = OUTER_WRAPPERS
        .into_iter()
        .find(|wrapper| wraps(*wrapper, &names))
    {
        for name in names.iter_mut().filter(|name| name.starts_with(prefix)) {
            name.drain(..prefix.len());
        }
    }
    names
}

fn without(name: &str, words: &[&str]) -> String {
    let kept = name.split('.').filter(|word| !words.contains(word));
    Vec::from_iter(kept).join(".")
}

/// Describes `name`, which matches none that is published.
fn missing(name: &str, published: &[&str]) -> MissingName {
    let shortened = |name: &str| String::from_iter(name.chars().take(LONGEST_COMPARED));
    let wanted = shortened(&unwrapped(&[name])[0]);

    let distances = unwrapped(published).into_iter();
    let distances = distances.map(|plain| strsim::levenshtein(&wanted, &shortened(&plain)));
    let mut ranked: Vec<_> = distances.zip(published).collect();
    ranked.sort_unstable();

    let nearest = ranked.iter().take(SUGGESTIONS);
    MissingName::near(name, nearest.map(|(_, name)| name.to_string()).collect())
}

/// A layer with adapters may be published in both of these.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Form {
    Parts,
    Merged,
}

impl Form {
    fn other(self) -> Self {
        match self {
            Self::Parts => Self::Merged,
            Self::Merged => Self::Parts,
        }
    }
}

/// The layers that are in their parts among these names.
fn adapted_layers<'a>(names: impl Iterator<Item = &'a str>) -> HashSet<&'a str> {
    let layer_of = |name| enclosing(name).find(|(_, child)| BASE_LAYERS.contains(child));
    names.filter_map(layer_of).map(|(layer, _)| layer).collect()
}

/// The layer among the `adapted` that a tensor is in, and the form of it that the tensor is of.
fn form_of<'a>(name: &'a str, adapted: &HashSet<&str>) -> Option<(&'a str, Form)> {
    let (layer, child) = enclosing(name).find(|(path, _)| adapted.contains(path))?;

    // A merged layer has its tensors directly under its own name.
    let is_merged = name.len() == layer.len() + 1 + child.len();
    Some((layer, if is_merged { Form::Merged } else { Form::Parts }))
}

/// Takes out of `untaken` the names of one form, for each layer whose other form is among the
/// `taken`.
fn drop_other_forms(untaken: &mut Vec<&str>, taken: &[&str]) {
    if untaken.is_empty() {
        return;
    }

    let adapted = adapted_layers(untaken.iter().chain(taken).copied());
    let taken_forms = taken.iter().filter_map(|name| form_of(name, &adapted));
    let taken_forms: HashSet<_> = taken_forms.collect();

    untaken.retain(|name| {
        form_of(name, &adapted)
            .is_none_or(|(layer, form)| !taken_forms.contains(&(layer, form.other())))
    });
}

/// From the outside in, each module that a tensor is in, with the next word of the tensor's name.
fn enclosing(name: &str) -> impl Iterator<Item = (&str, &str)> {
    let dots = name.match_indices('.').map(|(dot, _)| &name[..dot]);
    dots.zip(name.split('.').skip(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_called_module_is_not_taken_for_a_wrapper() {
        let own = ["module.w", "w"];

        let wrapped = ["module.module.w", "module.w"];
        assert_eq!(match_names(&own, &wrapped), wrapped.map(Some));
        assert_eq!(match_names(&own, &["w"]), [None, Some("w")]);
    }

    #[test]
    fn a_plain_layer_never_takes_a_base_layer() {
        let adapted = ["base_model.model.q.base_layer.weight"];

        assert_eq!(match_names(&["q.weight"], &adapted), [None]);
        assert_eq!(match_names(&adapted, &["q.weight"]), [Some("q.weight")]);
    }

    #[test]
    fn names_that_differ_only_by_a_wrapper_match_only_exactly() {
        let published = ["a._orig_mod.w", "_orig_mod.a.w"];

        assert_eq!(match_names(&["a.w"], &published), [None]);
        assert_eq!(match_names(&published, &published), published.map(Some));
    }

    #[test]
    fn plain_names_lose_no_tensor_that_has_no_other_form() {
        let twins = ["a._orig_mod.w", "_orig_mod.a.w"];
        let unmerged = ["q.base_layer.weight", "q.lora_A.default.weight"];

        for names in [twins, unmerged] {
            assert_eq!(plain_names(&names), names.map(|name| Some(name.to_owned())));
        }
    }

    #[test]
    fn either_form_of_an_adapted_layer_counts_as_all_of_it() {
        let parts = ["q.base_layer.weight", "q.lora_A.default.weight"];
        let left = |mut untaken: Vec<&'static str>, taken: &[&str]| {
            drop_other_forms(&mut untaken, taken);
            untaken
        };

        assert_eq!(left(vec![parts[0], parts[1], "k"], &["q.weight"]), ["k"]);
        assert_eq!(left(vec!["q.weight", parts[1]], &parts[..1]), parts[1..]);
    }
}
