//! For a caller with no CUDA of its own, whose arrays belong to several frameworks and their streams.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::{AsStream, RawStream, sealed};
use crate::cuda::{Event, call};
use crate::memory::Part;
use crate::os::spawn;
use crate::{Gpu, Result, wait};

/// A point in a stream's work. Its clones move with it.
#[derive(Clone)]
pub struct Progress(Gpu, Arc<Event>);

impl Progress {
    /// The point after the work queued so far, or `None` if that work is being captured.
    pub fn mark(gpu: Gpu, stream: &RawStream) -> Result<Option<Self>> {
        let _entered = gpu.enter_aside()?;
        if stream.raw().is_capturing()? {
            return Ok(None);
        }
        Self::record(gpu, stream).map(Some)
    }

    /// As `mark`, but also in a capture, where only `precede` may use it.
    pub fn record(gpu: Gpu, stream: &RawStream) -> Result<Self> {
        Self::unplaced(gpu).and_then(|progress| progress.move_to(stream).map(|()| progress))
    }

    /// It has passed until it is moved.
    pub(crate) fn unplaced(gpu: Gpu) -> Result<Self> {
        Event::new(gpu).map(|event| Self(gpu, event.into()))
    }

    pub(super) fn event(&self) -> &Arc<Event> {
        &self.1
    }

    /// Of its stream.
    pub fn gpu(&self) -> Gpu {
        self.0
    }

    /// Moves it to the end of `stream`'s work so far.
    pub fn move_to(&self, stream: &RawStream) -> Result<()> {
        self.0.enter().and_then(|_entered| self.1.record(stream.raw()))
    }

    /// Moves it to the end of `earlier`'s work so far, and puts `later`'s next work behind it. Says whether that
    /// is being captured.
    pub fn chain(&self, earlier: &RawStream, later: &RawStream) -> Result<bool> {
        let _entered = self.0.enter()?;
        self.1.chain(earlier.raw(), later.raw()).and_then(|()| earlier.raw().is_capturing())
    }

    /// Puts `stream`'s next work behind it.
    pub fn precede(&self, stream: &RawStream) -> Result<()> {
        self.0.enter().and_then(|_entered| self.1.precede(stream.raw()))
    }

    /// A stream that has failed runs nothing any more, so that counts too.
    pub fn has_passed(&self) -> bool {
        self.1.is_over()
    }
}

/// A short-lived stream, on which each call moves that point behind it.
pub(crate) struct Marking<'a>(pub &'a RawStream, pub &'a Progress);

impl AsStream for Marking<'_> {}

impl sealed::Stream for Marking<'_> {
    fn handle(&self) -> *mut std::ffi::c_void {
        self.0.handle()
    }

    fn context(&self) -> Option<*mut std::ffi::c_void> {
        None
    }

    fn keep_alive(&self) -> Option<Arc<dyn std::any::Any + Send + Sync>> {
        None
    }

    fn is_short_lived(&self) -> bool {
        true
    }

    fn mark(&self) -> Option<&Progress> {
        Some(self.1)
    }
}

/// Puts `later`'s next work behind `earlier`'s work so far. An event cannot cross the edge of a capture.
pub fn chain_streams(gpu: Gpu, earlier: &RawStream, later: &RawStream) -> Result<()> {
    let (_entered, earlier, later) = (gpu.enter()?, earlier.raw(), later.raw());
    if earlier.is_capturing()? || later.is_capturing()? { Ok(()) } else { Event::new(gpu)?.chain(earlier, later) }
}

/// Waits for all of this process's work on `gpu`. Nothing can interrupt the driver's own wait, so a thread makes that.
pub fn await_all_work(gpu: Gpu) -> Result<()> {
    let outcome = Arc::new(OnceLock::new());
    let (shared, waiter) = (outcome.clone(), std::thread::current());
    spawn("warpring sync", move || {
        _ = shared.set(gpu.synchronize());
        waiter.unpark();
    })?;
    wait::park_until(Duration::MAX, || outcome.get().cloned())?.unwrap_or(Ok(()))
}

/// Copies a part to another of its length, in `stream`'s order. It waits for the stream unless both are on the GPU.
///
/// # Safety
/// Both must be valid until the copy has run, and device parts need a `gpu`.
pub unsafe fn copy_part(gpu: Option<Gpu>, stream: &RawStream, from: Part, to: Part) -> Result<()> {
    let address = |part| match part {
        Part::Host { address, .. } => (address as u64, false),
        Part::Device { address, .. } => (address, true),
        Part::Gap(_) => (0, false),
    };
    let ((source, is_from_gpu), (target, is_to_gpu), len) = (address(from), address(to), from.len().min(to.len()));
    if source == 0 || target == 0 || len == 0 {
        return Ok(());
    }
    let Some(gpu) = gpu.filter(|_| is_from_gpu || is_to_gpu) else {
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy(source as *const u8, target as *mut u8, len) };
        return Ok(());
    };
    let (_entered, stream, stays_on_gpu) = (gpu.enter()?, stream.raw(), is_from_gpu && is_to_gpu);
    if !stays_on_gpu {
        wait::for_gpu(|| stream.is_done())?;
    }
    // SAFETY: the caller's promise. The driver tells host addresses from the GPU's.
    unsafe { call!(cuMemcpyAsync(target, source, len, stream.0)) }?;
    if stays_on_gpu { Ok(()) } else { stream.synchronize() }
}
