//! Versions that never change, and so can lend their tensors as slices.
//!
//! A model's memory goes round: the [`Pool`] has a pull fill it, a [`Model`] and its clones read
//! it, and the last of them gives it back.
//!
//! Invariants:
//!
//! - The memory is allocated here, and no user ever gets a region of it. Peers may only read it.
//! - It is written only within [`Pool::fill`], which has taken it out of the pool. It becomes a
//!   model only once that pull has ended, after which nothing more lands.
#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Weak},
};

use actix_mesh_dtype::Dtype;
use half::{bf16, f16};
use parking_lot::Mutex;

use super::{
    pulled::Pulled,
    request::{Destination, Role},
};
use crate::{
    error::{Error, Result},
    tensor::{Schema, Tensor},
    worker::Worker,
};

/// A type whose slices a [`Model`] can lend.
pub trait Element: bytemuck::Pod {
    /// That of the tensors whose elements it stands for.
    const DTYPE: Dtype;
}

macro_rules! elements {
    ($($type:ty: $dtype:ident),*) => {
        $(impl Element for $type {
            const DTYPE: Dtype = Dtype::$dtype;
        })*
    };
}

elements!(f64: F64, f32: F32, f16: F16, bf16: BF16);
elements!(i64: I64, i32: I32, i16: I16, i8: I8, u64: U64, u32: U32, u16: U16, u8: U8);

/// One model's tensors.
struct Memory {
    dest: Destination,
    /// By name, each tensor's index.
    indices: BTreeMap<String, usize>,
}

/// Keeps the memory of one model that nobody uses any more, for the next version.
pub(super) struct Pool {
    worker: Arc<Worker>,
    spare: Mutex<Option<Memory>>,
}

impl Pool {
    pub fn new(worker: Arc<Worker>) -> Arc<Self> {
        let spare = Mutex::default();
        Arc::new(Self { worker, spare })
    }

    /// Has `pull` fill memory for `schema`, which is packed. It gives `None` if it has to be tried
    /// again. Once it has ended, nothing may write to the destination.
    pub async fn fill<F: Future<Output = Result<Option<Pulled>>>>(
        self: &Arc<Self>,
        schema: &Schema,
        layout: u64,
        pull: impl FnOnce(Destination) -> F,
    ) -> Result<Option<Model>> {
        let memory = self.take(schema, layout)?;

        match pull(memory.dest.clone()).await {
            Ok(Some(pulled)) => Ok(Some(Model(Arc::new(Version {
                memory: Some(memory),
                pulled,
                pool: Arc::downgrade(self),
            })))),
            unfinished => {
                self.give_back(memory);
                unfinished.map(|_| None)
            }
        }
    }

    fn take(&self, schema: &Schema, layout: u64) -> Result<Memory> {
        let spare = self.spare.lock().take();
        match spare {
            Some(spare) if schema.describes(&spare.dest.tensors) => return Ok(spare),
            Some(unfit) => self.worker.drop_elsewhere(unfit),
            None => {}
        }

        let mut indices = BTreeMap::new();
        for (index, names) in schema.names.iter().enumerate() {
            indices.extend(names.iter().map(|name| (name.clone(), index)));
        }

        let buffer = self.worker.rdma.alloc(schema.padded_len())?;
        let dest = Destination {
            tensors: Arc::new(schema.lay_out(&buffer.into())?),
            role: Role::Model,
            layout,
        };
        Ok(Memory { dest, indices })
    }

    fn give_back(&self, memory: Memory) {
        if self.worker.check_not_forked().is_err() {
            return;
        }

        // The caller may be a request, which should not wait for a model to be freed.
        let surplus = self.spare.lock().replace(memory);
        if let Some(surplus) = surplus {
            self.worker.drop_elsewhere(surplus);
        }
    }
}

struct Version {
    /// `None` only while this is being dropped.
    memory: Option<Memory>,
    pulled: Pulled,
    pool: Weak<Pool>,
}

impl Drop for Version {
    fn drop(&mut self) {
        if let (Some(memory), Some(pool)) = (self.memory.take(), self.pool.upgrade()) {
            pool.give_back(memory);
        }
    }
}

/// One whole version, which never changes. A [`Follower`](crate::Follower) gives it.
///
/// Clones share the memory, so take one for each request. When the last is dropped, that memory is
/// used for a later version. A forked child shares it with its parent, and must not use it.
#[derive(Clone)]
pub struct Model(Arc<Version>);

impl Model {
    fn memory(&self) -> &Memory {
        self.0.memory.as_ref().expect("only the drop takes it")
    }

    /// For the next version's deltas to start from. They must only be read.
    pub(super) fn tensors(&self) -> Arc<[Tensor]> {
        self.memory().dest.tensors.tensors.clone()
    }

    fn tensor(&self, name: &str) -> Result<&Tensor> {
        let Memory { dest, indices } = self.memory();
        match indices.get(name) {
            Some(index) => Ok(&dest.tensors.tensors[*index]),
            None => Err(Error::MissingKey(name.into())),
        }
    }

    /// Whether the two are clones of each other. Two trainers may well use the same number.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Its number.
    pub fn version(&self) -> u64 {
        self.0.pulled.version()
    }

    /// How it came here, and what was attached to it.
    pub fn pulled(&self) -> &Pulled {
        &self.0.pulled
    }

    /// Its tensors' names, in order. Tied tensors have several.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.memory().indices.keys().map(String::as_str)
    }

    /// The type of a tensor's elements.
    pub fn dtype(&self, name: &str) -> Result<Dtype> {
        Ok(self.tensor(name)?.dtype())
    }

    /// The shape of a tensor, or of the shard of it that is here.
    pub fn shape(&self, name: &str) -> Result<&[usize]> {
        Ok(self.tensor(name)?.shape())
    }

    /// A tensor's bytes, in row-major order.
    pub fn bytes(&self, name: &str) -> Result<&[u8]> {
        let region = self.tensor(name)?.region();
        if region.is_empty() {
            return Ok(&[]);
        }

        // SAFETY: the region is initialised host memory, which `self` keeps alive. By this module's
        // invariants nothing writes to it until the last clone of `self` has been dropped.
        Ok(unsafe { std::slice::from_raw_parts(region.as_ptr(), region.len()) })
    }

    /// A tensor's elements, in row-major order. `T` must be their type.
    pub fn slice<T: Element>(&self, name: &str) -> Result<&[T]> {
        let dtype = self.dtype(name)?;
        if dtype != T::DTYPE {
            let reason = format!(
                "its dtype is {dtype}, and not {}; ask for that type, or have it cast",
                T::DTYPE
            );
            return Err(Error::mismatch(name, reason));
        }

        match self.bytes(name)? {
            [] => Ok(&[]),
            bytes => bytemuck::try_cast_slice(bytes)
                .map_err(|error| Error::mismatch(name, error.to_string())),
        }
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Model(version {})", self.version())
    }
}
