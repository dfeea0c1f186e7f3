//! The caller's memory for one transfer, and what kind of values it holds.

use std::sync::Mutex;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::copier::Location;
use crate::cuda::{Event, StreamHandle};
use crate::stream::failure_epoch;
use crate::stream::sealed::Stream;
use crate::{DType, Error, Gpu, Header, RawStream, Result, limits, wait};

/// The type of a message's values. All zeros is plain bytes, which match any type.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Element {
    dtype: u64,
    /// For a framework, which has more types than `DType` does. Padded with zeros.
    name: [u8; 40],
}

impl Element {
    /// `U8` is plain bytes.
    pub fn of(dtype: DType) -> Self {
        Self { dtype: if dtype == DType::U8 { 0 } else { dtype as u64 }, ..Self::zeroed() }
    }

    /// A type that matches only one of the same name.
    pub fn named(name: &str) -> Result<Self> {
        let mut element = Self::zeroed();
        let too_long = || Error::invalid(format!("the name of the type {name} is too long for a message"));
        element.name.get_mut(..name.len()).ok_or_else(too_long)?.copy_from_slice(name.as_bytes());
        Ok(element)
    }

    pub(super) fn matches(&self, other: &Self) -> bool {
        self == other || [self, other].contains(&&Self::zeroed())
    }

    /// `None` for a named type.
    pub(super) fn header(&self, len: usize) -> Option<Header> {
        match DType::from_code(self.dtype as u8) {
            Some(dtype) => Header::elements(dtype, len / dtype.size()).ok(),
            None => (self.name[0] == 0).then(|| Header::bytes(len)),
        }
    }

    pub(super) fn describe(&self, len: usize) -> String {
        let named = || format!("{len} bytes of {}", String::from_utf8_lossy(&self.name).trim_end_matches('\0'));
        self.header(len).map_or_else(named, |header| header.to_string())
    }
}

/// Dense memory on the host or on a GPU.
pub struct Buffer {
    pub(super) start: Location,
    pub(super) len: usize,
    pub(super) element: Element,
    /// Follows the GPU work that the caller had queued when it posted the transfer.
    ready: Option<(Gpu, Event)>,
    epoch_at_post: u64,
    pub(super) owner: Mutex<Option<Box<dyn Send + Sync>>>,
}

impl Buffer {
    /// Host memory, unless `on_gpu` follows. `owner` is kept for as long as the buffer.
    ///
    /// # Safety
    /// Until the buffer's transfer has finished, a send must be able to read that memory, and a receive to
    /// write it, with nothing racing.
    pub unsafe fn new(address: u64, len: usize, element: Element, owner: Box<dyn Send + Sync>) -> Result<Self> {
        limits::MESSAGE_BYTES.check(len as u64)?;
        Ok(Self {
            start: Location { address, gpu: None },
            len,
            element,
            ready: None,
            epoch_at_post: failure_epoch(),
            owner: Some(owner).into(),
        })
    }

    /// Says that the memory is on `gpu`, where the work that is now queued on `stream` may still use it.
    pub fn on_gpu(mut self, gpu: Gpu, stream: &RawStream) -> Result<Self> {
        let (_entered, stream) = (gpu.enter()?, StreamHandle(stream.handle().cast()));
        if stream.is_capturing()? {
            return Err(Error::invalid("a tagged message cannot be captured in a graph"));
        }
        if self.len > 0 {
            let event = Event::new(gpu)?;
            event.record(stream)?;
            (self.start.gpu, self.ready) = (Some(gpu), Some((gpu, event)));
        }
        Ok(self)
    }

    /// Whether that work may have been behind a call that failed. Ask once it is ready.
    pub(super) fn may_be_spoiled(&self) -> bool {
        self.ready.is_some() && failure_epoch() != self.epoch_at_post
    }

    /// Whether the caller's earlier work is done with the memory.
    #[inline]
    pub(super) fn wait_until_ready(&self, timeout: Duration) -> Result<bool> {
        let Some((gpu, event)) = &self.ready else { return Ok(true) };
        let _entered = gpu.enter_aside()?;
        let passed =
            wait::until(&mut wait::Closely, timeout, |_| event.has_passed().map(|passed| passed.then_some(())));
        passed.map(|passed| passed.is_some())
    }
}
