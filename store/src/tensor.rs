//! Memory with a dtype and a shape.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    ops::Range,
    sync::Arc,
};

use actix_rdma::{Exposure, RdmaClient, Region};

use crate::{
    Dtype, Error,
    cast::cast,
    error::Result,
    geometry::{Block, Grid, Layout, Step, Unpack, Walk},
    worker::in_parallel,
};

/// Tensors by name.
pub type StateDict = BTreeMap<String, Tensor>;

/// The most bytes of a tensor that one thread holds on the host at a time.
pub(crate) const PIECE: usize = 512 << 10;

/// A view of memory, on the host or a device, as a tensor or as one rank's shard of a tensor. Clones share the memory.
///
/// ```
/// use actix_tensor_store::{Dtype, Tensor};
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(actix_rdma::Rdma::default()).start().await?;
/// # let rdma = actix_rdma::Rdma::of(&proc)?;
/// let matrix = Tensor::from_bytes(&rdma, Dtype::U8, &[2, 3], &[1, 2, 3, 4, 5, 6])?;
/// assert_eq!(matrix.slice(&[0..2, 1..3])?.to_vec()?, [2, 3, 5, 6]);
///
/// let lower_half = Tensor::alloc(&rdma, Dtype::BF16, &[512, 64])?.shard_of(&[1024, 64], &[512, 0])?;
/// assert_eq!(lower_half.byte_len(), 65_536);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Tensor {
    pub(crate) layout: Layout,
    /// From its first element to the end of its last.
    region: Region,
}

impl Tensor {
    /// Views the start of `memory` as a tensor in row-major order.
    pub fn new(memory: impl Into<Region>, dtype: Dtype, shape: &[usize]) -> Result<Self> {
        Self::over(
            &memory.into(),
            0,
            Layout::whole(dtype, shape).map_err(Error::Invalid)?,
        )
    }

    /// Views `memory` as a tensor whose elements are `strides` elements apart.
    pub fn strided(
        memory: impl Into<Region>,
        dtype: Dtype,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        let layout = Layout::whole(dtype, shape).and_then(|layout| layout.strided(strides));
        Self::over(&memory.into(), 0, layout.map_err(Error::Invalid)?)
    }

    /// A tensor in new host memory.
    pub fn alloc(rdma: &RdmaClient, dtype: Dtype, shape: &[usize]) -> Result<Self> {
        Self::alloc_as(rdma, Layout::whole(dtype, shape).map_err(Error::Invalid)?)
    }

    /// A tensor in new host memory, with a copy of `bytes`.
    pub fn from_bytes(
        rdma: &RdmaClient,
        dtype: Dtype,
        shape: &[usize],
        bytes: &[u8],
    ) -> Result<Self> {
        let tensor = Self::alloc(rdma, dtype, shape)?;
        tensor.copy_from_slice(bytes).map(|()| tensor)
    }

    /// `layout` is packed.
    pub(crate) fn alloc_as(rdma: &RdmaClient, layout: Layout) -> Result<Self> {
        Ok(Self {
            region: rdma.alloc(layout.grid.byte_len())?.into(),
            layout,
        })
    }

    /// Like [`alloc_as`](Self::alloc_as), in memory that is the caller's own, across a fork too.
    pub(crate) fn alloc_private(rdma: &RdmaClient, layout: Layout) -> Result<Self> {
        Ok(Self {
            region: rdma.alloc_private(layout.grid.byte_len())?.into(),
            layout,
        })
    }

    pub(crate) fn over(memory: &Region, start: usize, layout: Layout) -> Result<Self> {
        let end = layout
            .grid
            .span()
            .and_then(|span| span.checked_add(start))
            .filter(|end| *end <= memory.len());
        let Some(end) = end else {
            let (dtype, shape, len) = (layout.dtype, &layout.block.shape, memory.len());
            return Err(Error::Invalid(format!(
                "{len} bytes can't hold a {dtype} tensor of shape {shape:?} as laid out"
            )));
        };
        Ok(Self {
            region: memory.slice(start..end)?,
            layout,
        })
    }

    /// Declares it the part, starting at `offset`, of a tensor of shape `global`.
    pub fn shard_of(self, global: &[usize], offset: &[usize]) -> Result<Self> {
        Ok(Self {
            layout: self.layout.placed(global, offset).map_err(Error::Invalid)?,
            region: self.region,
        })
    }

    /// A view of part of it, which is a shard of the same whole. Dimensions that are left out stay as they are.
    pub fn slice(&self, ranges: &[Range<usize>]) -> Result<Self> {
        let mut layout = self.layout.slice(ranges).map_err(Error::Invalid)?;
        layout.grid.strides.clone_from(&self.layout.grid.strides);
        let start = if layout.block.len() == 0 {
            0
        } else {
            self.layout.grid.start_of(&layout.grid.block)
        };
        Self::over(&self.region, start * layout.grid.width, layout)
    }

    /// Marks it with a number that the store gives back with it, such as which library's tensor it was.
    #[must_use]
    #[doc(hidden)]
    pub fn with_tag(mut self, tag: u8) -> Self {
        self.layout.tag = tag;
        self
    }

    /// Its mark, which is 0 unless one was given.
    #[doc(hidden)]
    pub fn tag(&self) -> u8 {
        self.layout.tag
    }

    /// The type of its elements.
    pub fn dtype(&self) -> Dtype {
        self.layout.dtype
    }

    /// The shape of the part that is here.
    pub fn shape(&self) -> &[usize] {
        &self.layout.block.shape
    }

    /// The shape of the whole tensor.
    pub fn global_shape(&self) -> &[usize] {
        &self.layout.global
    }

    /// Where this part starts in the whole tensor.
    pub fn offset(&self) -> &[usize] {
        &self.layout.block.offset
    }

    /// The bytes that its elements take, without any gaps between them.
    pub fn byte_len(&self) -> usize {
        self.layout.grid.byte_len()
    }

    /// Its memory, from its first element to the end of its last.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// Whether the two are the same elements in the same memory, as tied weights are.
    pub fn is_same_view(&self, other: &Self) -> bool {
        self.region.as_ptr() == other.region.as_ptr() && self.layout == other.layout
    }

    /// A copy of its elements, in row-major order.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        self.gather(&self.layout.grid.block)
    }

    /// Sets its elements from `bytes`, which are in row-major order.
    pub fn copy_from_slice(&self, bytes: &[u8]) -> Result<()> {
        if bytes.len() != self.byte_len() {
            return Err(Error::Invalid(format!(
                "{self:?} takes {} bytes, not {}",
                self.byte_len(),
                bytes.len()
            )));
        }
        let mut rest = bytes;
        self.pieces().iter().try_for_each(|piece| {
            self.scatter(
                piece,
                rest.split_off(..piece.len() * self.layout.grid.width)
                    .unwrap_or_default(),
            )
        })
    }

    /// Shows its elements to `visit` in row-major order, a bounded piece at a time.
    pub fn read(&self, mut visit: impl FnMut(&[u8])) -> Result<()> {
        self.pieces()
            .iter()
            .try_for_each(|piece| self.gather(piece).map(|bytes| visit(&bytes)))
    }

    /// Lets `change` alter its elements in row-major order, a bounded piece at a time.
    pub fn modify(&self, mut change: impl FnMut(&mut [u8])) -> Result<()> {
        self.pieces().iter().try_for_each(|piece| {
            let mut bytes = self.gather(piece)?;
            change(&mut bytes);
            self.scatter(piece, &bytes)
        })
    }

    pub(crate) fn pieces(&self) -> Vec<Block> {
        self.layout.grid.block.split(PIECE / self.layout.grid.width)
    }

    /// The cells of `block`, packed.
    pub(crate) fn gather(&self, block: &Block) -> Result<Vec<u8>> {
        let width = self.layout.grid.width;
        let (mut packed, mut steps) = (vec![0; block.len() * width], Vec::new());
        if !packed.is_empty() {
            let walk = Walk::between(
                &self.layout.grid,
                &Grid::packed(width, block.clone()),
                block,
            );
            Step::plan(walk, width, false, &mut |step| steps.push(step));
        }
        let read = |walk: &Walk, into: &mut [u8]| {
            walk.runs().try_for_each(|(from, to)| {
                self.region
                    .read_at(from * width, &mut into[to * width..][..walk.run * width])
            })
        };
        for step in steps {
            match step {
                Step::Direct(walk) => read(&walk, &mut packed)?,
                Step::Staged { fetch, unpack } => {
                    let mut staged = vec![0; fetch.len() * width];
                    read(&fetch, &mut staged)?;
                    for (at, run) in unpack.land(&unpack.arrange(&staged, width), width) {
                        packed[at..][..run.len()].copy_from_slice(run);
                    }
                }
            }
        }
        Ok(packed)
    }

    /// Sets the cells of `block`, which is not empty.
    pub(crate) fn scatter(&self, block: &Block, packed: &[u8]) -> Result<()> {
        let walk = Walk::between(
            &Grid::packed(self.layout.grid.width, block.clone()),
            &self.layout.grid,
            block,
        );
        self.unpack(&Unpack::new(&walk), packed, self.dtype())
    }

    pub(crate) fn unpack(&self, unpack: &Unpack, staged: &[u8], from: Dtype) -> Result<()> {
        let cells = cast(
            unpack.arrange(staged, from.bitsize().div_ceil(8)),
            from,
            self.dtype(),
        );
        Ok(unpack
            .land(&cells, self.layout.grid.width)
            .try_for_each(|(at, run)| self.region.write_at(at, run))?)
    }

    /// The memory of `block`, which is not empty, if that is packed.
    pub(crate) fn run_of(&self, block: &Block) -> Option<Region> {
        let grid = &self.layout.grid;
        let is_packed =
            Walk::between(grid, &Grid::packed(grid.width, block.clone()), block).run == block.len();
        let start = grid.start_of(block) * grid.width;
        self.region
            .slice(start..start + block.len() * grid.width)
            .ok()
            .filter(|_| is_packed)
    }

    /// Sets its elements from a tensor that has the same ones.
    pub(crate) fn copy_from(&self, source: &Self) -> Result<()> {
        let copy = |piece: &Block| self.copy_block_from(source, piece);
        in_parallel(&self.pieces(), self.byte_len(), copy).map(drop)
    }

    fn copy_block_from(&self, source: &Self, block: &Block) -> Result<()> {
        match (self.run_of(block), source.run_of(block)) {
            (Some(to), Some(from)) => Ok(to.copy_from(&from)?),
            _ => self.scatter(block, &source.gather(block)?),
        }
    }

    /// The CRC-32 of the cells of `block`.
    pub(crate) fn checksum(&self, block: &Block) -> Result<u32> {
        let mut sum = crc32fast::Hasher::new();
        for piece in block.split(PIECE / self.layout.grid.width) {
            sum.update(&self.gather(&piece)?);
        }
        Ok(sum.finalize())
    }

    /// Fails unless it can take the value of `key`.
    pub(crate) fn check_destination(&self, key: &str) -> Result<()> {
        match self.layout.grid.may_overlap() {
            true => Err(Error::mismatch(
                key,
                "the destination's elements share memory; give a contiguous tensor",
            )),
            false if !self.region.is_writable() => {
                Err(Error::mismatch(key, "the destination is read-only"))
            }
            false => Ok(()),
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.shape() == self.global_shape() {
            true => write!(f, "Tensor({} {:?})", self.dtype(), self.shape()),
            false => write!(
                f,
                "Tensor({} {} of {:?})",
                self.dtype(),
                self.layout.block,
                self.global_shape()
            ),
        }
    }
}

/// Each distinct view of memory in a state dict, with all the names that it has. Tied weights are one view.
pub(crate) struct Distinct {
    pub names: Vec<Vec<String>>,
    pub tensors: Arc<[Tensor]>,
}

impl Distinct {
    pub fn of(state_dict: &StateDict) -> Self {
        let mut names: Vec<Vec<String>> = Vec::new();
        let mut tensors = Vec::new();
        let mut seen = HashMap::new();
        for (name, tensor) in state_dict {
            // Empty tensors have no memory to be told apart by.
            let unique = (tensor.byte_len() == 0).then_some(name);
            let view = (tensor.region.as_ptr(), &tensor.layout, unique);
            let index = *seen.entry(view).or_insert_with(|| {
                names.push(Vec::new());
                tensors.push(tensor.clone());
                tensors.len() - 1
            });
            names[index].push(name.clone());
        }
        Self {
            names,
            tensors: tensors.into(),
        }
    }

    pub fn layouts(&self) -> impl Iterator<Item = &Layout> {
        self.tensors.iter().map(|tensor| &tensor.layout)
    }

    /// Whether these are exposures of exactly the tensors' memory.
    pub fn lie_in(&self, exposures: &[Exposure<Region>]) -> bool {
        let extent = |region: &Region| (region.as_ptr(), region.len());
        let own = self.tensors.iter().map(|tensor| extent(&tensor.region));
        own.eq(exposures.iter().map(|exposure| extent(exposure.region())))
    }
}

/// Packed copies of the tensors, in one allocation of private host memory. Those that are tied stay tied.
///
/// Use it where the tensors must be free to change while a put or a save of their present values goes on.
pub fn copy_of(rdma: &RdmaClient, state_dict: &StateDict) -> Result<StateDict> {
    let distinct = Distinct::of(state_dict);
    let room_for = |tensor: &Tensor| tensor.byte_len().next_multiple_of(64);
    let bytes = distinct
        .tensors
        .iter()
        .map(room_for)
        .fold(0, usize::saturating_add);
    // One allocation gets huge pages, which most tensors are too small for.
    let memory = Region::from(rdma.alloc_private(bytes)?);

    let mut copies = Vec::new();
    let mut pieces = Vec::new();
    let mut start = 0;
    for (index, tensor) in distinct.tensors.iter().enumerate() {
        let packed = tensor.layout.repacked(tensor.dtype());
        copies.push(Tensor::over(&memory, start, packed)?);
        pieces.extend(tensor.pieces().into_iter().map(|piece| (index, piece)));
        start += room_for(tensor);
    }

    in_parallel(&pieces, bytes, |(index, piece)| {
        copies[*index].copy_block_from(&distinct.tensors[*index], piece)
    })?;

    let mut copied = StateDict::new();
    for (names, copy) in distinct.names.into_iter().zip(copies) {
        copied.extend(names.into_iter().map(|name| (name, copy.clone())));
    }
    Ok(copied)
}
