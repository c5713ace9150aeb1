//! Which blobs each key stands for.

use std::{collections::BTreeMap, ops::Bound, rc::Rc};

use super::{
    protocol::{Found, Scope},
    space::Blob,
};
use crate::{Error, error::Result, geometry::Layout};

#[derive(Clone)]
pub(super) struct Item {
    pub opaque: bool,
    pub blobs: Vec<Rc<Blob>>,
}

pub(super) type Items = BTreeMap<String, Item>;

enum Entry {
    One(Item),
    Dict(Items),
}

#[derive(Default)]
pub(super) struct Catalog(BTreeMap<String, Entry>);

impl Catalog {
    /// Joins what each rank has put, and changes either all its keys or none.
    pub fn commit(&mut self, scope: &Scope, ranks: impl IntoIterator<Item = Items>) -> Result<()> {
        let mut joined = Items::new();
        for (name, item) in ranks.into_iter().flatten() {
            let whole = joined.entry(name.clone()).or_insert(Item {
                opaque: item.opaque,
                blobs: Vec::new(),
            });
            if whole.opaque != item.opaque {
                return Err(Error::mismatch(
                    &scope.label(&name),
                    "it is a tensor on only some of the ranks",
                ));
            }
            whole.blobs.extend(item.blobs);
        }
        for (name, item) in &mut joined {
            item.drop_replicas()
                .map_err(|reason| Error::mismatch(&scope.label(name), reason))?;
        }
        match scope {
            Scope::Keys => self.0.extend(
                joined
                    .into_iter()
                    .map(|(key, item)| (key, Entry::One(item))),
            ),
            Scope::Dict(key) => drop(self.0.insert(key.clone(), Entry::Dict(joined))),
        }
        Ok(())
    }

    /// Where the values are, and the blobs to hold while they are read.
    pub fn find(
        &self,
        scope: &Scope,
        names: Option<Vec<String>>,
    ) -> Result<(Vec<Found>, Vec<Rc<Blob>>)> {
        let (mut found, mut blobs) = (Vec::new(), Vec::new());
        for (name, item) in self.select(scope, names)? {
            let shards = item
                .blobs
                .iter()
                .map(|blob| blob.locate(|| scope.label(&name)))
                .collect::<Result<_>>()?;
            found.push(Found {
                name,
                opaque: item.opaque,
                shards,
            });
            blobs.extend(item.blobs.iter().cloned());
        }
        Ok((found, blobs))
    }

    fn select(&self, scope: &Scope, names: Option<Vec<String>>) -> Result<Vec<(String, &Item)>> {
        let entry = |key: &String| {
            self.0
                .get(key)
                .ok_or_else(|| Error::MissingKey(key.clone()))
        };
        let Scope::Dict(key) = scope else {
            let one = |key| match entry(&key)? {
                Entry::One(item) => Ok((key, item)),
                Entry::Dict(_) => Err(Error::mismatch(
                    &key,
                    "it is a state dict; use get_state_dict",
                )),
            };
            return names.into_iter().flatten().map(one).collect();
        };
        let Entry::Dict(items) = entry(key)? else {
            return Err(Error::mismatch(key, "it is not a state dict; use get"));
        };
        let unasked = items
            .iter()
            .filter(|(_, item)| item.opaque || names.is_none());
        let unasked: Vec<_> = unasked
            .map(|(name, item)| Ok((name.clone(), item)))
            .collect();
        let member = |name: String| match items.get(&name) {
            Some(item) => Ok((name, item)),
            None => Err(Error::MissingKey(scope.label(&name))),
        };
        names
            .into_iter()
            .flatten()
            .map(member)
            .chain(unasked)
            .collect()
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
    /// Keeps one copy of each element, the lowest rank's, and checks that none is missing.
    fn drop_replicas(&mut self) -> Result<(), String> {
        let mut needed = vec![0];
        if !self.opaque {
            let Layout { dtype, global, .. } = &self.blobs[0].layout;
            let mut layouts = self.blobs.iter().map(|blob| &blob.layout);
            if let Some(other) =
                layouts.find(|other| other.dtype != *dtype || other.global != *global)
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
            let shares = Layout::whole(*dtype, global)?.grid.block.cover(offers);
            let shares = shares.map_err(|gap| {
                format!("no rank put its part {gap}; a shard must be put with all its ranks")
            })?;
            // An empty tensor keeps one blob, for its dtype and shape.
            if !shares.is_empty() {
                needed = shares.into_iter().map(|(index, _)| index).collect();
                needed.dedup();
            }
        }
        self.blobs = needed
            .into_iter()
            .map(|index| self.blobs[index].clone())
            .collect();
        Ok(())
    }
}
