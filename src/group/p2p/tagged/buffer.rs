//! The caller's memory for one transfer, and what kind of values it holds.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::copier::Location;
use crate::message::ElementType;
use crate::stream::{Progress, failure_epoch};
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

    /// For a kernel, to which a type is plain bytes unless it is a `DType`.
    pub(super) fn nearest_header(&self, len: usize) -> Header {
        let by_name = || match ElementType::named(self.name().rsplit('.').next()) {
            ElementType::Known(dtype) => Self::of(dtype).header(len),
            _ => None,
        };
        self.header(len).or_else(by_name).unwrap_or(Header::bytes(len))
    }

    fn name(&self) -> String {
        String::from_utf8_lossy(&self.name).trim_end_matches('\0').into()
    }

    pub(super) fn describe(&self, len: usize) -> String {
        let named = || format!("{len} bytes of {}", self.name());
        self.header(len).map_or_else(named, |header| header.to_string())
    }
}

/// A send that is queued as it is posted needs no mark before it, so only its poster may see one that has none yet.
const UNPLACED: u64 = u64::MAX;
const ELSEWHERE: u64 = u64::MAX - 1;

/// Dense memory on the host or on a GPU.
pub struct Buffer {
    pub(super) start: Location,
    pub(super) len: usize,
    pub(super) element: Element,
    /// Follows the GPU work that the caller had queued when it posted the transfer, and then each piece that is queued.
    pub(super) mark: Option<Progress>,
    /// The id of the stream on which the mark lies, or `UNPLACED`, or `ELSEWHERE`.
    mark_stream: AtomicU64,
    /// The caller's, which lives only while it posts the transfer.
    pub(super) stream: RawStream,
    pub(super) is_captured: bool,
    /// The work that has just made it must not part it from the captured transfers before it.
    pub is_stand_in: bool,
    epoch_at_post: u64,
    pub(super) owner: Mutex<Option<Box<dyn Send + Sync>>>,
}

impl Buffer {
    /// Host memory, unless `on_gpu` follows.
    ///
    /// # Safety
    /// Until the buffer's transfer has finished and its mark has passed, a send must be able to read that memory, and a
    /// receive to write it, with nothing racing.
    pub unsafe fn new(address: u64, len: usize, element: Element) -> Result<Self> {
        limits::MESSAGE_BYTES.check(len as u64)?;
        Ok(Self {
            start: Location { address, gpu: None },
            len,
            element,
            mark: None,
            mark_stream: UNPLACED.into(),
            stream: RawStream::DEFAULT,
            is_captured: false,
            is_stand_in: false,
            epoch_at_post: failure_epoch(),
            owner: None.into(),
        })
    }

    /// Says that the memory is on `gpu`, where the work that is now queued on `stream` may still use it.
    pub fn on_gpu(mut self, gpu: Gpu, stream: &RawStream) -> Result<Self> {
        let _entered = gpu.enter()?;
        (self.stream, self.is_captured) = (*stream, stream.raw().is_capturing()?);
        if self.len > 0 || self.is_captured {
            (self.start.gpu, self.mark) = (Some(gpu), Some(Progress::unplaced(gpu)?));
        }
        Ok(self)
    }

    /// Its mark, which this puts on the caller's stream if it lies nowhere yet.
    #[inline]
    pub(super) fn marked(&self) -> Result<Option<&Progress>> {
        if self.mark.is_some() && self.mark_stream.load(Relaxed) == UNPLACED {
            self.move_mark(&self.stream)?;
        }
        Ok(self.mark.as_ref())
    }

    #[inline]
    pub(super) fn move_mark(&self, stream: &RawStream) -> Result<()> {
        self.mark.as_ref().map_or(Ok(()), |mark| mark.move_to(stream)).and_then(|()| self.note_mark_on(stream))
    }

    #[inline]
    pub(super) fn note_mark_on(&self, stream: &RawStream) -> Result<()> {
        self.id_of(stream).map(|id| self.mark_stream.store(id.unwrap_or(ELSEWHERE), Relaxed))
    }

    /// Puts `stream` behind its mark.
    #[inline]
    pub(super) fn precede(&self, stream: &RawStream) -> Result<()> {
        match self.marked()? {
            Some(mark) if self.id_of(stream)? != Some(self.mark_stream.load(Relaxed)) => mark.precede(stream),
            _ => Ok(()),
        }
    }

    #[inline]
    fn id_of(&self, stream: &RawStream) -> Result<Option<u64>> {
        let gpu = self.start.gpu.filter(|_| !self.is_captured);
        gpu.map(|gpu| gpu.enter().and_then(|_entered| stream.raw().id())).transpose()
    }

    /// Keeps what `owner` makes until the transfer has finished. It is given the mark, unless a graph orders the memory.
    pub fn owned_by<T: Send + Sync + 'static>(self, owner: impl FnOnce(Option<Progress>) -> T) -> Self {
        let owner = Box::new(owner(self.mark.clone().filter(|_| !self.is_captured)));
        Self { owner: Mutex::new(Some(owner)), ..self }
    }

    /// Whether the caller's work may have been behind a call that failed. Ask once it has run, or a piece is queued.
    pub(super) fn may_be_spoiled(&self) -> bool {
        self.mark.is_some() && failure_epoch() != self.epoch_at_post
    }

    /// Whether the caller's earlier work is done with the memory.
    #[inline]
    pub(super) fn wait_until_ready(&self, timeout: Duration) -> Result<bool> {
        let Some(mark) = self.marked()? else { return Ok(true) };
        Ok(wait::until(&mut wait::Closely, timeout, |_| Result::<_>::Ok(mark.has_passed().then_some(())))?.is_some())
    }
}
