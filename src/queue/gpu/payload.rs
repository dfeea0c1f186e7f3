//! A *GPU payload* is the parts of one item that lie on one GPU. The item carries its *label*, which says where they wait.
//!
//! Small ones wait in the label itself. On a GPU that processes share, that is faster than any way between its
//! contexts.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};

use bytemuck::{Pod, Zeroable};

use super::slabs::Use;
use crate::cuda::{StreamHandle, call};
use crate::memory::Part;
use crate::os::Presence;
use crate::queue::list::Word;
use crate::queue::{NAME, QueueFile, QueueHandle, Room};
use crate::stream::sealed::Stream;
use crate::{Error, Gpu, RawStream, Result, wait};

const SLAB_FROM: usize = 256 << 10;
const PART_ALIGNMENT: usize = 256;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Label {
    gpu: [u8; 16],
    len: usize,
    segment: usize,
    /// Zero if the parts follow.
    slab: u64,
}

impl Label {
    /// With the bytes that follow it.
    fn read(bytes: &[u8]) -> Result<(Self, &[u8])> {
        let (label, rest) = bytes.split_at_checked(size_of::<Self>()).ok_or_else(garbled)?;
        Ok((bytemuck::pod_read_unaligned(label), rest))
    }
}

fn garbled() -> Error {
    Error::corrupt(NAME, "an item whose GPU parts are not as it says")
}

/// Its item must be put while it lives.
pub struct GpuPayload {
    /// What the item must carry.
    pub label: Vec<u8>,
    pub(in crate::queue) room: Option<Room>,
}

impl GpuPayload {
    /// The GPU on which this process should have the parts.
    pub fn gpu_of(label: &[u8]) -> Result<Gpu> {
        Gpu::same_or_nearest(&Label::read(label)?.0.gpu)
    }
}

/// Each part's offset in a GPU payload, its address and its length. The payload's length too.
fn lay_out(parts: &[Part]) -> (Vec<(u64, u64, usize)>, usize) {
    let mut end = 0usize;
    let place = |part: &Part| {
        let offset = end.next_multiple_of(if part.len() < PART_ALIGNMENT { 1 } else { PART_ALIGNMENT });
        end = offset + part.len();
        Some((offset as u64, part.address()?, part.len()))
    };
    (parts.iter().filter(|part| part.len() > 0).filter_map(place).collect(), end)
}

/// The GPU's context must be current.
fn outside_capture(stream: &RawStream) -> Result<StreamHandle> {
    let stream = StreamHandle(stream.handle().cast());
    if stream.is_capturing()? {
        Err(Error::invalid("a queue's calls cannot be captured in a graph"))
    } else {
        Ok(stream)
    }
}

/// A getter's hold on a slab's contents, until its copy has run.
struct Reading {
    file: Arc<QueueFile>,
    segment: usize,
    _slab: Use,
    _presence: Option<Arc<Presence>>,
}

impl Drop for Reading {
    fn drop(&mut self) {
        self.file.table()[self.segment].touch();
        self.file.table()[self.segment].reader.set(0);
    }
}

impl QueueHandle {
    /// Waits for `stream`, and copies the parts to where they outlive this process.
    ///
    /// # Safety
    /// The parts must be readable on `gpu`.
    pub unsafe fn stow(self: &Arc<Self>, gpu: Gpu, stream: &RawStream, parts: &[Part]) -> Result<GpuPayload> {
        let (file, _entered, (places, len)) = (self.file()?, gpu.enter()?, lay_out(parts));
        let stream = outside_capture(stream)?;
        // Only this wait may be interrupted, since no copy may outlast the claim on its target.
        wait::for_gpu(|| stream.is_done())?;
        let copy_to = |start: u64| {
            // SAFETY: the caller's promise, and the target has `len` bytes until the stream is done.
            let copy = |&(offset, from, len)| unsafe { call!(cuMemcpyAsync(start + offset, from, len, stream.0)) };
            places.iter().try_for_each(copy).and(stream.synchronize())
        };
        let mut label = Label { gpu: gpu.uuid(), len, ..Label::zeroed() };
        match (len >= SLAB_FROM).then(|| self.claim_slab(gpu, len)).transpose()? {
            Some(Ok((room, slab))) => {
                let segment = &file.table()[room.segment];
                segment.committed.store(0, Relaxed);
                copy_to(slab.address)?;
                segment.committed.set(len as u64);
                self.keep_tidying();
                (label.segment, label.slab) = (room.segment, segment.version.get());
                return Ok(GpuPayload { label: bytemuck::bytes_of(&label).into(), room: Some(room) });
            }
            Some(Err(why)) => {
                static WARNING: Once = Once::new();
                WARNING.call_once(|| tracing::warn!("a queue's large CUDA tensors go through host memory: {why}"));
            }
            None => {}
        }
        let mut label = bytemuck::bytes_of(&label).to_vec();
        let lacking =
            |_| Error::OutOfMemory { bytes: len as u64, kind: "host", reason: "the allocator refused".into() };
        label.try_reserve_exact(len).map_err(lacking)?;
        label.resize(size_of::<Label>() + len, 0);
        copy_to(label[size_of::<Label>()..].as_mut_ptr() as u64).map(|()| GpuPayload { label, room: None })
    }

    /// Fills the parts in `stream`'s order. It comes before `take`, and they are right only if that succeeds.
    ///
    /// # Safety
    /// The parts must be writable on `gpu` until the work on `stream` is done. The label must not be pinned.
    pub unsafe fn fetch(&self, label: &[u8], gpu: Gpu, stream: &RawStream, parts: &[Part]) -> Result<()> {
        let (file, _entered, (places, len)) = (self.file()?, gpu.enter()?, lay_out(parts));
        let (stream, (label, rest)) = (outside_capture(stream)?, Label::read(label)?);
        if label.len != len || rest.len() != if label.slab == 0 { len } else { 0 } {
            return Err(garbled());
        }
        let copy_from = |start: u64| {
            // SAFETY: the caller's promise, and the source has `len` bytes. The driver stages host memory at once.
            let copy = |&(offset, to, len)| unsafe { call!(cuMemcpyAsync(to, start + offset, len, stream.0)) };
            places.iter().try_for_each(copy)
        };
        if label.slab == 0 {
            return copy_from(rest.as_ptr() as u64);
        }
        let segment = file.table().get(label.segment).filter(|segment| segment.is_on_gpu()).ok_or_else(garbled)?;
        let Some(slab) = self.slab_of((label.segment, label.slab), &label.gpu, len, gpu)? else {
            // A slab is given back only once its item has been taken.
            return if segment.version.get() == label.slab { Err(garbled()) } else { Ok(()) };
        };
        if !segment.reader.replace(0, self.own.number) {
            // Another getter has it, so this copy must be over before the item is taken.
            wait::for_gpu(|| stream.is_done())?;
            return copy_from(slab.address).and(stream.synchronize());
        }
        let (address, _presence) = (slab.address, self.own.presence.clone());
        let reading = Reading { file: self.file.clone(), segment: label.segment, _slab: slab, _presence };
        copy_from(address).and(stream.drop_in_order(reading))
    }
}
