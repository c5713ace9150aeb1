//! Which blobs each key stands for, and how the ranks' parts of a put become one value.

use std::{collections::BTreeMap, ops::Bound, rc::Rc};

use super::{
    account::Blob,
    protocol::{Found, PutSignature, Scope, Selection},
};
use crate::{
    error::{Error, Result},
    geometry::Layout,
};

/// One stored value.
#[derive(Clone)]
pub(super) struct Item {
    /// Set for the bytes of a value that is no tensor.
    pub digest: Option<u64>,
    /// Its shards, in the order of the ranks that put them. There is at least one.
    pub blobs: Vec<Rc<Blob>>,
}

/// By name.
pub(super) type Items = BTreeMap<String, Item>;

impl Item {
    pub fn is_tensor(&self) -> bool {
        self.digest.is_none()
    }

    /// The indices of the blobs that are the first to have some element. The error is the reason
    /// why the blobs don't make up one whole tensor.
    fn needed_blobs(&self) -> Result<Vec<usize>, String> {
        if !self.is_tensor() {
            return Ok(vec![0]);
        }

        let Layout { dtype, global, .. } = &self.blobs[0].layout;
        for blob in &self.blobs {
            let other = &blob.layout;
            if other.dtype != *dtype || other.global != *global {
                return Err(format!(
                    "it is {dtype} {global:?} on one rank and {} {:?} on another",
                    other.dtype, other.global
                ));
            }
        }

        let whole = Layout::whole(*dtype, global)?;
        let offers = self.blobs.iter().map(|blob| &blob.layout.grid.block);
        let parts = whole.grid.block.cover(offers.enumerate()).map_err(|gap| {
            format!("no rank put its part {gap}; a shard must be put with all its ranks")
        })?;

        let mut needed: Vec<_> = parts.into_iter().map(|(index, _)| index).collect();
        needed.dedup();

        // An empty tensor keeps one blob, for its dtype and shape.
        if needed.is_empty() {
            needed.push(0);
        }
        Ok(needed)
    }
}

/// Joins the ranks' parts, replicas and all. Values that are no tensors must be equal on all ranks.
pub(super) fn join(scope: &Scope, parts: Vec<Items>) -> Result<Items> {
    let mut joined = Items::new();

    for (name, item) in parts.into_iter().flatten() {
        let Some(whole) = joined.get_mut(&name) else {
            joined.insert(name, item);
            continue;
        };

        if whole.is_tensor() != item.is_tensor() {
            let reason = "it is a tensor on only some of the ranks";
            return Err(Error::mismatch(&scope.label(&name), reason));
        }
        if whole.digest != item.digest {
            let ranks = [whole.blobs[0].rank, item.blobs[0].rank];
            return Err(Error::ranks_disagree(&scope.label(&name), ranks));
        }
        whole.blobs.extend(item.blobs);
    }
    Ok(joined)
}

/// Keeps one copy of each element, the lowest rank's, and checks that none is missing.
pub(super) fn without_replicas(scope: &Scope, joined: &Items) -> Result<Items> {
    let mut items = Items::new();

    for (name, item) in joined {
        let needed = item
            .needed_blobs()
            .map_err(|reason| Error::mismatch(&scope.label(name), reason))?;

        let kept = Item {
            digest: item.digest,
            blobs: needed.iter().map(|at| item.blobs[*at].clone()).collect(),
        };
        items.insert(name.clone(), kept);
    }
    Ok(items)
}

/// What is under one key.
enum Entry {
    One(Item),
    Dict {
        items: Items,
        /// The group of ranks that put it, if they named one.
        group: Option<u64>,
    },
}

#[derive(Default)]
pub(super) struct Catalog {
    entries: BTreeMap<String, Entry>,
}

impl Catalog {
    /// Changes either all the put's keys or none.
    pub fn commit(&mut self, put: &PutSignature, items: Items) -> Result<()> {
        match &put.scope {
            Scope::Keys => {
                for (key, item) in items {
                    self.entries.insert(key, Entry::One(item));
                }
            }
            Scope::Dict(key) => {
                let group = put.group;
                self.check_may_replace(key, group, &items)?;
                self.entries
                    .insert(key.clone(), Entry::Dict { items, group });
            }
        }
        Ok(())
    }

    /// Fails if `new` would drop a tensor that another group of ranks has put. Pipeline stages that
    /// each take themselves for the whole would otherwise replace each other's layers.
    fn check_may_replace(&self, key: &str, new_group: Option<u64>, new: &Items) -> Result<()> {
        let Some(Entry::Dict { items, group }) = self.entries.get(key) else {
            return Ok(());
        };
        let is_other_group = group.is_some() && new_group.is_some() && *group != new_group;
        if !is_other_group {
            return Ok(());
        }

        for (name, item) in items {
            if item.is_tensor() && !new.contains_key(name) {
                let reason = format!(
                    "another group of ranks has put {name:?} there, which this put would drop; \
                     number the ranks of all pipeline stages as one world, or delete the key first"
                );
                return Err(Error::mismatch(key, reason));
            }
        }
        Ok(())
    }

    /// Where the values are, and the blobs to hold while they are read.
    pub fn find(&self, selection: &Selection) -> Result<(Vec<Found>, Vec<Rc<Blob>>)> {
        let scope = selection.scope();
        let mut found = Vec::new();
        let mut blobs = Vec::new();

        for (name, item) in self.select(selection)? {
            let mut shards = Vec::new();
            for blob in &item.blobs {
                shards.push(blob.locate(|| scope.label(name))?);
                blobs.push(blob.clone());
            }

            found.push(Found {
                name: name.clone(),
                opaque_digest: item.digest,
                shards,
            });
        }
        Ok((found, blobs))
    }

    fn select<'a>(&'a self, selection: &'a Selection) -> Result<Vec<(&'a String, &'a Item)>> {
        match selection {
            Selection::Keys(keys) => keys.iter().map(|key| Ok((key, self.one(key)?))).collect(),
            Selection::Dict(key) => Ok(self.dict(key)?.iter().collect()),
            Selection::Members {
                key,
                names,
                branches,
            } => Ok(select_members(self.dict(key)?, names, branches)),
        }
    }

    fn one(&self, key: &str) -> Result<&Item> {
        match self.entry(key)? {
            Entry::One(item) => Ok(item),
            Entry::Dict { .. } => Err(Error::mismatch(
                key,
                "it is a state dict; use get_state_dict",
            )),
        }
    }

    fn dict(&self, key: &str) -> Result<&Items> {
        match self.entry(key)? {
            Entry::Dict { items, .. } => Ok(items),
            Entry::One(_) => Err(Error::mismatch(key, "it is not a state dict; use get")),
        }
    }

    fn entry(&self, key: &str) -> Result<&Entry> {
        let entry = self.entries.get(key);
        entry.ok_or_else(|| Error::MissingKey(key.into()))
    }

    /// Removes `key`, and tells whether it was there.
    pub fn delete(&mut self, key: &str) -> bool {
        self.entries.remove(key).is_some()
    }

    pub fn exists(&self, key: &str) -> bool {
        self.entries.contains_key(key)
    }

    /// The keys that start with `prefix`, sorted.
    pub fn keys(&self, prefix: &str) -> Vec<String> {
        let from_prefix = (Bound::Included(prefix), Bound::Unbounded);
        self.entries
            .range::<str, _>(from_prefix)
            .map(|(key, _)| key)
            .take_while(|key| key.starts_with(prefix))
            .cloned()
            .collect()
    }
}

/// The members of a state dict that [`Selection::Members`] stands for, sorted by name.
fn select_members<'a>(
    items: &'a Items,
    names: &[String],
    branches: &[String],
) -> Vec<(&'a String, &'a Item)> {
    let mut members: BTreeMap<_, _> = items.iter().filter(|(_, item)| !item.is_tensor()).collect();

    for name in names.iter().chain(branches) {
        members.extend(items.get_key_value(name));
    }
    for branch in branches {
        // A slash is the character after a dot, so this is every name that goes on with a dot.
        members.extend(items.range(format!("{branch}.")..format!("{branch}/")));
    }
    members.into_iter().collect()
}
