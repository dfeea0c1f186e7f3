//! An array as an argument of one call. One that a kernel or a copy cannot use as it lies gets a dense stand-in.

use foldhash::HashMap;
use pyo3::intern;
use pyo3::prelude::*;
use warpring::bindings::{Leaf, Part};

use super::read::{Export, Placement, read};
use super::{Class, Streams, type_name};
use crate::errors::invalid;
use crate::frameworks::helper;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// Read, and then written.
    Update,
    /// Written, and made for this call on its framework's current stream.
    New,
    /// Read, and kept by a loan for as long as that takes.
    Lent,
}

pub struct Array<'py> {
    pub value: Bound<'py, PyAny>,
    pub class: Class,
    pub access: Access,
    pub(super) placement: Placement,
    pub(super) export: Export<'py>,
    pub(super) stand_in: Option<Box<Self>>,
}

impl<'py> Array<'py> {
    /// Only looks at it. `prepare` must come before it is used.
    #[inline]
    pub fn read(value: &Bound<'py, PyAny>, class: Class, access: Access, streams: &Streams) -> PyResult<Self> {
        let (placement, export) = read(value, class, streams)?;
        Ok(Self { value: value.clone(), class, access, placement, export, stand_in: None })
    }

    #[inline]
    pub fn prepared(value: &Bound<'py, PyAny>, class: Class, access: Access, streams: &Streams) -> PyResult<Self> {
        let mut array = Self::read(value, class, access, streams)?;
        array.prepare(streams).map(|()| array)
    }

    #[inline]
    pub fn prepare(&mut self, streams: &Streams) -> PyResult<()> {
        self.prepare_for(None, streams)
    }

    /// With `sent`, a target takes that leaf in a stand-in, and casts it afterwards.
    #[inline]
    pub(super) fn prepare_for(&mut self, sent: Option<&Leaf>, streams: &Streams) -> PyResult<()> {
        let Placement { strides, pending, is_read_only, .. } = &self.placement;
        if *is_read_only && self.is_callers_target() {
            return Err(invalid(format!("cannot receive into a read-only {}", type_name(&self.value))).0);
        }
        if self.is_reachable(streams) && strides.is_none() && *pending == [false; 2] && sent.is_none() {
            Ok(())
        } else {
            self.make_stand_in(sent, streams)
        }
    }

    #[inline]
    fn is_reachable(&self, streams: &Streams) -> bool {
        self.placement.gpu.is_none_or(|gpu| gpu as i32 == streams.ordinal())
    }

    /// Whether it can take a leaf of its shape and another type of floats.
    pub(super) fn can_cast(&self, sent: &Leaf) -> PyResult<bool> {
        let is_float =
            |leaf: &Leaf| leaf.element.name().is_some_and(|name| name.starts_with("float") || name == "bfloat16");
        if !(is_float(sent) && is_float(self.leaf()) && sent.shape == self.leaf().shape) {
            return Ok(false);
        }
        let knows = match self.class {
            Class::Tensor => helper!(self.value.py(), "tensors", "knows"),
            Class::NumPy | Class::CuPy => helper!(self.value.py(), "arrays", "knows"),
            _ => return Ok(false),
        };
        knows.call1((sent.element.name(),))?.is_truthy()
    }

    #[cold]
    fn make_stand_in(&mut self, sent: Option<&Leaf>, streams: &Streams) -> PyResult<()> {
        let (py, Placement { leaf, gpu, strides, .. }) = (self.value.py(), &self.placement);
        let (is_reachable, dtype) = (self.is_reachable(streams), sent.and_then(|sent| sent.element.name()));
        if let Some(gpu) = gpu.filter(|_| !is_reachable && self.class != Class::Tensor) {
            return Err(invalid(format!("the {} is on cuda:{gpu}; give its end that device", type_name(&self.value))).0);
        }
        let is_expanded = strides.iter().flatten().zip(&leaf.shape).any(|(&stride, &size)| stride == 0 && size > 1);
        if is_expanded && self.is_callers_target() {
            return Err(invalid("cannot receive into an expanded array, whose elements share memory").0);
        }
        let dense = match self.class {
            Class::Tensor => helper!(py, "tensors", "stand_in").call1((
                &self.value,
                streams.ordinal(),
                self.access != Access::Write,
                dtype,
            ))?,
            Class::NumPy | Class::CuPy => helper!(py, "arrays", "stand_in").call1((&self.value, dtype))?,
            Class::Buffer => helper!(py, "buffers", "stand_in").call1((&self.value,))?,
            _ => {
                let adopted = helper!(py, "dlpack", "adopt").call1((&self.value, gpu.is_some()))?;
                *self = Self::prepared(&adopted, Class::of(&adopted)?, self.access, streams)?;
                return Ok(());
            }
        };
        let dense = Self::read(&dense, Class::of(&dense)?, Access::New, streams)?;
        if dense.placement.strides.is_some() || dense.leaf().len != sent.unwrap_or(leaf).len {
            return Err(invalid(format!("the {} changed while it was being read", type_name(&self.value))).0);
        }
        self.stand_in = Some(dense.into());
        Ok(())
    }

    pub fn is_on_gpu(&self) -> bool {
        self.placement.gpu.is_some()
    }

    pub fn leaf(&self) -> &Leaf {
        &self.placement.leaf
    }

    /// `None` if its elements lie in row-major order with no gaps.
    pub(super) fn strides_in_bytes(&self) -> Option<Vec<isize>> {
        let Placement { leaf, strides, .. } = &self.placement;
        let counts_elements = matches!(self.class, Class::Tensor | Class::Jax | Class::DLPack);
        let unit = if counts_elements { leaf.len / leaf.shape.iter().product::<usize>().max(1) } else { 1 };
        Some(strides.as_ref()?.iter().map(|&stride| stride as isize * unit as isize).collect())
    }

    /// The dense memory that the call uses.
    #[inline]
    pub fn part(&self) -> Part {
        let Placement { leaf, address, gpu, .. } = &self.stand_in.as_deref().unwrap_or(self).placement;
        match gpu {
            Some(_) => Part::Device { address: *address, len: leaf.len },
            None => Part::Host { address: *address as usize, len: leaf.len },
        }
    }

    /// What keeps that memory from being reused. A tensor does not, since it can be given another storage.
    pub fn owner(&self) -> PyResult<Py<PyAny>> {
        let Self { value, class, .. } = self.stand_in.as_deref().unwrap_or(self);
        let storage = (*class == Class::Tensor).then(|| value.call_method0(intern!(value.py(), "untyped_storage")));
        Ok(storage.transpose()?.unwrap_or_else(|| value.clone()).unbind())
    }

    /// Whether the caller's two arrays have the same first element.
    pub fn shares_start_with(&self, other: &Self) -> bool {
        self.leaf().len > 0 && other.leaf().len > 0 && self.placement.address == other.placement.address
    }

    pub(super) fn is_callers_target(&self) -> bool {
        matches!(self.access, Access::Write | Access::Update)
    }

    /// Moves what the call wrote into a stand-in to the caller's own array.
    pub(super) fn write_back(&self) -> PyResult<()> {
        let (py, Some(dense)) = (self.value.py(), self.stand_in.as_ref().filter(|_| self.is_callers_target())) else {
            return Ok(());
        };
        let write_back = match self.class {
            Class::Tensor => helper!(py, "tensors", "write_back"),
            Class::Buffer => {
                self.scatter_into_buffer(dense);
                return Ok(());
            }
            _ => helper!(py, "arrays", "write_back"),
        };
        write_back.call1((&self.value, &dense.value)).map(drop)
    }

    /// Python has no way to assign to a buffer of any format and strides.
    fn scatter_into_buffer(&self, dense: &Self) {
        let Export::Buffer(buffer) = &self.export else { return };
        let (item_bytes, mut index) = (buffer.item_size(), vec![0; buffer.dimensions()]);
        for item in 0..buffer.item_count() {
            index.iter_mut().zip(buffer.shape()).rev().fold(item, |rest, (at, &size)| {
                *at = rest % size;
                rest / size
            });
            let from = (dense.placement.address as *const u8).wrapping_add(item * item_bytes);
            // SAFETY: both are exported, the buffer is writable, and the stand-in has its length.
            unsafe { from.copy_to_nonoverlapping(buffer.get_ptr(&index).cast(), item_bytes) };
        }
    }
}

/// Finds arrays that are the same elements of the same memory.
pub(super) struct Ties(HashMap<(u64, usize, usize), usize>);

impl Ties {
    pub fn with_capacity(arrays: usize) -> Self {
        Self(HashMap::with_capacity_and_hasher(arrays, Default::default()))
    }

    /// The index in `earlier` of an array that `array` is tied to. Otherwise it expects `array` to be added next.
    #[inline]
    pub fn find(&mut self, earlier: &[Array], array: &Array) -> Option<usize> {
        let Placement { leaf, address, .. } = &array.placement;
        // Different arrays can share an address and a length, as a matrix and its transpose do.
        for attempt in (0..).take_while(|_| leaf.len > 0) {
            let index = self.0.entry((*address, leaf.len, attempt)).or_insert(earlier.len());
            match earlier.get(*index) {
                Some(known) if known.placement == array.placement => return Some(*index),
                Some(_) => {}
                None => {
                    *index = earlier.len();
                    break;
                }
            }
        }
        None
    }
}
