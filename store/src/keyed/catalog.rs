//! Which blobs each key stands for.

use std::{collections::BTreeMap, ops::Bound, rc::Rc};

use super::{
    protocol::{Found, Scope, Selection, Topic},
    space::Blob,
};
use crate::{Error, error::Result, geometry::Layout};

#[derive(Clone)]
pub(super) struct Item {
    /// Set for the bytes of a value that is no tensor.
    pub digest: Option<u64>,
    pub blobs: Vec<Rc<Blob>>,
}

pub(super) type Items = BTreeMap<String, Item>;

enum Entry {
    One(Item),
    Dict { items: Items, group: Option<u64> },
}

/// Joins the ranks' parts, replicas and all.
pub(super) fn join(scope: &Scope, parts: Vec<Items>) -> Result<Items> {
    let mut joined = Items::new();
    for (name, item) in parts.into_iter().flatten() {
        let Some(whole) = joined.get_mut(&name) else {
            joined.insert(name, item);
            continue;
        };
        if whole.digest.is_some() != item.digest.is_some() {
            return Err(Error::mismatch(
                &scope.label(&name),
                "it is a tensor on only some of the ranks",
            ));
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
            .needed()
            .map_err(|reason| Error::mismatch(&scope.label(name), reason))?;
        let blobs = needed
            .into_iter()
            .map(|index| item.blobs[index].clone())
            .collect();
        items.insert(
            name.clone(),
            Item {
                digest: item.digest,
                blobs,
            },
        );
    }
    Ok(items)
}

#[derive(Default)]
pub(super) struct Catalog(BTreeMap<String, Entry>);

impl Catalog {
    /// Changes either all the put's keys or none.
    pub fn commit(&mut self, topic: &Topic, items: Items) -> Result<()> {
        let Scope::Dict(key) = &topic.scope else {
            self.0
                .extend(items.into_iter().map(|(key, item)| (key, Entry::One(item))));
            return Ok(());
        };

        // Pipeline stages that each take themselves for the whole would replace each other's layers.
        if let Some(Entry::Dict {
            items: old,
            group: Some(other),
        }) = self.0.get(key)
            && topic.group.is_some_and(|group| group != *other)
            && let Some((lost, _)) = old
                .iter()
                .find(|(name, item)| item.digest.is_none() && !items.contains_key(*name))
        {
            let reason = format!(
                "another group of ranks has put {lost:?} there, which this put would drop; number the ranks of all \
                 pipeline stages as one world, or delete the key first"
            );
            return Err(Error::mismatch(key, reason));
        }
        let group = topic.group;
        self.0.insert(key.clone(), Entry::Dict { items, group });
        Ok(())
    }

    /// Where the values are, and the blobs to hold while they are read.
    pub fn find(&self, selection: &Selection) -> Result<(Vec<Found>, Vec<Rc<Blob>>)> {
        let scope = selection.scope();
        let mut found = Vec::new();
        let mut blobs = Vec::new();
        for (name, item) in self.select(selection)? {
            let shards = item
                .blobs
                .iter()
                .map(|blob| blob.locate(|| scope.label(name)));
            found.push(Found {
                name: name.clone(),
                opaque: item.digest.is_some(),
                shards: shards.collect::<Result<_>>()?,
            });
            blobs.extend(item.blobs.iter().cloned());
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
            } => {
                let items = self.dict(key)?;
                let opaque = items.iter().filter(|(_, item)| item.digest.is_some());
                let mut members: BTreeMap<_, _> = opaque.collect();
                for name in names.iter().chain(branches) {
                    members.extend(items.get_key_value(name));
                }
                for branch in branches {
                    // A slash is the character after a dot.
                    members.extend(items.range(format!("{branch}.")..format!("{branch}/")));
                }
                Ok(members.into_iter().collect())
            }
        }
    }

    fn one(&self, key: &str) -> Result<&Item> {
        match self.0.get(key) {
            Some(Entry::One(item)) => Ok(item),
            Some(Entry::Dict { .. }) => Err(Error::mismatch(
                key,
                "it is a state dict; use get_state_dict",
            )),
            None => Err(Error::MissingKey(key.to_owned())),
        }
    }

    fn dict(&self, key: &str) -> Result<&Items> {
        match self.0.get(key) {
            Some(Entry::Dict { items, .. }) => Ok(items),
            Some(Entry::One(_)) => Err(Error::mismatch(key, "it is not a state dict; use get")),
            None => Err(Error::MissingKey(key.to_owned())),
        }
    }

    pub fn delete(&mut self, key: &str) -> bool {
        self.0.remove(key).is_some()
    }

    pub fn exists(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub fn keys(&self, prefix: &str) -> Vec<String> {
        let keys = self
            .0
            .range::<str, _>((Bound::Included(prefix), Bound::Unbounded))
            .map(|(key, _)| key);
        keys.take_while(|key| key.starts_with(prefix))
            .cloned()
            .collect()
    }
}

impl Item {
    /// The indices of the blobs that have each element first.
    fn needed(&self) -> Result<Vec<usize>, String> {
        if self.digest.is_some() {
            return Ok(vec![0]);
        }
        let Layout { dtype, global, .. } = &self.blobs[0].layout;
        let mut layouts = self.blobs.iter().map(|blob| &blob.layout);
        if let Some(other) = layouts.find(|other| other.dtype != *dtype || other.global != *global)
        {
            return Err(format!(
                "it is {dtype} {global:?} on one rank and {} {:?} on another",
                other.dtype, other.global
            ));
        }

        let offers = self
            .blobs
            .iter()
            .map(|blob| &blob.layout.grid.block)
            .enumerate();
        let shares = Layout::whole(*dtype, global)?
            .grid
            .block
            .cover(offers)
            .map_err(|gap| {
                format!("no rank put its part {gap}; a shard must be put with all its ranks")
            })?;
        let mut needed: Vec<_> = shares.into_iter().map(|(index, _)| index).collect();
        needed.dedup();
        // An empty tensor keeps one blob, for its dtype and shape.
        Ok(if needed.is_empty() { vec![0] } else { needed })
    }
}
