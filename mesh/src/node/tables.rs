//! What plugins keep on a proc: their state and their stream services.
//!
//! The values are the plugins' own code, and may call back into the proc. So none is ever called or
//! dropped while a table is locked.

use std::{
    any::{Any, TypeId},
    hash::Hash,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use dashmap::DashMap;
use rustc_hash::FxBuildHasher;

use crate::{ProcId, net::Connection};

/// Takes the streams that peers open under one name.
type Service = Arc<dyn Fn(ProcId, Connection) + Send + Sync>;

#[derive(Default)]
pub(crate) struct PluginTables {
    extensions: DashMap<TypeId, Arc<dyn Any + Send + Sync>, FxBuildHasher>,
    services: DashMap<String, Service, FxBuildHasher>,
    /// The proc has stopped. This is set before the tables are emptied and read after an insertion,
    /// so a value that races with the stop is removed by one or the other.
    is_closed: AtomicBool,
}

impl PluginTables {
    /// Stores `value` unless there is one of its type, and gives whichever is kept.
    pub fn insert_extension<T: Send + Sync + 'static>(&self, value: Arc<T>) -> Arc<T> {
        let entry = self.extensions.entry(TypeId::of::<T>());
        let kept = entry.or_insert_with(|| value.clone()).clone();

        if self.is_closed.load(SeqCst) {
            self.extensions.remove(&TypeId::of::<T>());
        }
        kept.downcast().unwrap_or(value)
    }

    pub fn extension<T: Send + Sync + 'static>(&self) -> Option<Arc<T>> {
        let kept = self.extensions.get(&TypeId::of::<T>())?.clone();
        kept.downcast().ok()
    }

    pub fn insert_service(&self, name: &str, service: Service) {
        self.services.insert(name.to_owned(), service);

        if self.is_closed.load(SeqCst) {
            self.services.remove(name);
        }
    }

    pub(super) fn has_service(&self, name: &str) -> bool {
        self.services.contains_key(name)
    }

    pub(super) fn service(&self, name: &str) -> Option<Service> {
        self.services.get(name).map(|service| service.clone())
    }

    /// Empties the tables for good. What they held lives until the result is dropped, services
    /// first.
    pub(super) fn take_all(&self) -> impl Sized + use<> {
        self.is_closed.store(true, SeqCst);
        (take_values(&self.services), take_values(&self.extensions))
    }
}

/// Unlike `clear`, this drops no value under a lock.
fn take_values<K: Clone + Eq + Hash, V>(table: &DashMap<K, V, FxBuildHasher>) -> Vec<V> {
    let keys = Vec::from_iter(table.iter().map(|entry| entry.key().clone()));
    let removed = keys.iter().filter_map(|key| table.remove(key));
    removed.map(|(_, value)| value).collect()
}
