//! What the two CPU ends share: the check before each call, and failures that last.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytemuck::Zeroable;

use super::end_core::EndCore;
use super::explain::Awaited;
use crate::layout::{Driver, Identity};
use crate::memory::Part;
use crate::os::fork;
use crate::protocol::Stop;
use crate::rendezvous::Shared;
use crate::{Error, Header, Result};

const NOT_READY: u64 = u64::MAX;

pub(super) struct CpuEnd {
    pub core: EndCore,
    pub messages: u64,
    /// The fork generation in which calls may go ahead, so that one comparison covers every refusal.
    ready_in: u64,
    broken: Option<Box<Error>>,
}

impl CpuEnd {
    pub fn new(attachment: Shared) -> Self {
        Self { core: EndCore::new(attachment), messages: 0, ready_in: NOT_READY, broken: None }
    }

    #[inline]
    pub fn enter(&mut self) -> Result<()> {
        if self.ready_in == fork::generation() { Ok(()) } else { self.first_use() }
    }

    pub fn check(&self) -> Result<()> {
        self.core.refuse_forked()?;
        self.broken.as_deref().cloned().map_or(Ok(()), Err)
    }

    /// Until now the end might have become a stream end, so its peer has kept ringing its doorbell.
    #[cold]
    fn first_use(&mut self) -> Result<()> {
        self.check()?;
        let memory = self.core.memory();
        let identity = match memory.gpu_region() {
            Some(region) => region.cpu_view(memory.info.name())?.gpu.identity(),
            None => Identity { process: fork::process_token(), ..Identity::zeroed() },
        };
        self.core.declare(Driver::Cpu, &identity);
        self.core.page().quiet.store(1, Relaxed);
        self.ready_in = fork::generation();
        Ok(())
    }

    /// A wait that stops between messages may be tried again. One that stops inside a message ends
    /// this end, since half a message can be neither finished nor taken back.
    #[cold]
    pub fn fail(&mut self, stop: Stop, mid_message: bool, timeout: Duration, awaited: Awaited) -> Error {
        let error = self.core.explain(stop, timeout, awaited);
        if mid_message || matches!(stop, Stop::Corrupt(_) | Stop::Fault) {
            self.core.give_up();
            self.broken = Some(Box::new(error.clone()));
            self.ready_in = NOT_READY;
        }
        error
    }

    /// Refuses a `try_` call that could not finish without the peer.
    pub fn check_fits_ring(&self, length: usize, instead: &str) -> Result<()> {
        let geometry = &self.core.memory().info.geometry;
        if geometry.slots_for(length) <= geometry.capacity {
            return Ok(());
        }
        Err(Error::invalid(format!("a message of {length} bytes is larger than the ring, so it needs `{instead}`")))
    }
}

pub(super) fn check_host_parts(header: &Header, parts: &[Part]) -> Result<()> {
    if parts.iter().any(|part| matches!(part, Part::Device { len: 1.., .. })) {
        return Err(Error::invalid("an end on the CPU cannot reach GPU memory"));
    }
    header.check_parts(parts.iter().map(Part::len))
}
