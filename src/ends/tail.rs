//! A message larger than the ring, which a thread sends from a copy. So a caller that must not wait sends it whole.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use super::end_core::EndCore;
use super::message::Buffer;
use crate::layout::{End, STATE_GAVE_UP};
use crate::memory::RingMemory;
use crate::os::fork::ParentOnly;
use crate::os::spawn;
use crate::protocol::{Run, Stop, Writer, force_wake, leave, notify};
use crate::wait::interrupt::interruptible;
use crate::wait::{self, Unwoken};
use crate::{Header, Result};

/// Its end must publish nothing until it is done. Dropping it before that gives the ring up.
pub(super) struct Tail {
    pub progress: Arc<TailProgress>,
    _thread: ParentOnly<Sending>,
}

#[derive(Default)]
pub(super) struct TailProgress {
    /// One past the position that is being written.
    reached: AtomicU64,
    must_stop: AtomicBool,
    outcome: OnceLock<Result<(), Stop>>,
}

struct Sending(Option<JoinHandle<()>>, Arc<TailProgress>);

impl Tail {
    /// Sends the message at `position`.
    pub fn start(core: &EndCore, position: u64, header: Header, payload: Buffer) -> Result<Self> {
        let (memory, progress) = (core.attachment.memory.clone(), Arc::<TailProgress>::default());
        let shared = progress.clone();
        let thread = spawn("warpring send", move || shared.send(&memory, position, &header, &payload))?;
        Ok(Self { _thread: ParentOnly::new(Sending(Some(thread), progress.clone())), progress })
    }

    /// `timeout` bounds the wait for each slot.
    pub fn wait(&self, timeout: Duration) -> Result<(), Stop> {
        loop {
            let before = self.blocked_at();
            match wait::until(&mut Unwoken, timeout, |_| self.progress.outcome.get().copied().transpose())? {
                Some(()) => return Ok(()),
                None if timeout.is_zero() || self.blocked_at() == before => return Err(Stop::TimedOut),
                None => {}
            }
        }
    }

    pub fn blocked_at(&self) -> u64 {
        self.progress.reached.load(Relaxed).saturating_sub(1)
    }
}

impl TailProgress {
    pub fn is_done(&self) -> bool {
        self.outcome.get().is_some()
    }

    fn send(&self, memory: &RingMemory, position: u64, header: &Header, payload: &[u8]) {
        let slots = payload.chunks(memory.info.slot_bytes()).zip(position + 1..).map(|(bytes, reached)| {
            self.reached.store(reached, Relaxed);
            Run::Bytes(bytes)
        });
        let send = || Writer::new(position).send(memory, header, slots, Duration::MAX);
        let outcome = interruptible(&|| self.must_stop.load(Relaxed), send);
        match outcome {
            Ok(()) => notify(memory, End::PRODUCER),
            Err(_) => leave(memory, End::PRODUCER, STATE_GAVE_UP),
        }
        _ = self.outcome.set(outcome);
        force_wake(memory, End::PRODUCER);
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        self.1.must_stop.store(true, Relaxed);
        _ = self.0.take().map(JoinHandle::join);
    }
}
