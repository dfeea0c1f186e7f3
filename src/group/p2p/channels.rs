//! A group's own `send` and `recv`, over each pair's rings.

use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::Arc;
use std::time::Duration;

use super::PairRings;
use crate::group::control::ByPeer;
use crate::group::log::Act;
use crate::group::plan::Span;
use crate::{
    AsStream, Channel, Header, RawBuffer, RawStream, Result, Source, StreamConsumer, StreamOptions, StreamProducer,
    Target,
};

pub struct Channels {
    on_cpu: ByPeer<Channel>,
    on_gpu: ByPeer<(StreamProducer, StreamConsumer)>,
    rings: Arc<PairRings>,
    /// Of each wait on the GPU.
    timeout: Duration,
    holds: bool,
}

impl Channels {
    pub(crate) fn new(rings: PairRings, timeout: Duration) -> Self {
        let (on_cpu, on_gpu) = (ByPeer::none(rings.member()), ByPeer::none(rings.member()));
        Self { on_cpu, on_gpu, rings: rings.into(), timeout, holds: false }
    }

    /// Sends plain bytes.
    ///
    /// # Safety
    /// As for `Communicator::submit`. On the CPU the address must not be null, even of an empty span.
    pub unsafe fn send(
        &mut self,
        to: usize,
        Span { address, len }: Span,
        stream: &RawStream,
        timeout: Duration,
    ) -> Result<()> {
        if self.rings.gpu().is_none() {
            // SAFETY: the caller's promise.
            return self.send_on_cpu(
                to,
                &Header::bytes(len),
                unsafe { from_raw_parts(address as *const u8, len) },
                timeout,
            );
        }
        self.set_timeout(timeout);
        // SAFETY: the caller's promise.
        self.send_on_gpu(stream, to, &unsafe { RawBuffer::new(address, len) })
    }

    /// # Safety
    /// As for `send`.
    pub unsafe fn recv(
        &mut self,
        from: usize,
        Span { address, len }: Span,
        stream: &RawStream,
        timeout: Duration,
    ) -> Result<()> {
        if self.rings.gpu().is_none() {
            // SAFETY: the caller's promise.
            return self.recv_on_cpu(
                from,
                &Header::bytes(len),
                unsafe { from_raw_parts_mut(address as *mut u8, len) },
                timeout,
            );
        }
        self.set_timeout(timeout);
        // SAFETY: the caller's promise.
        self.recv_on_gpu(stream, from, &mut unsafe { RawBuffer::new(address, len) })
    }

    pub(crate) fn send_on_cpu(&mut self, to: usize, header: &Header, bytes: &[u8], timeout: Duration) -> Result<()> {
        self.note(true, to, bytes.len());
        let sent = self.cpu_ends(to, timeout)?.producer().send_with(header, &[bytes], timeout);
        sent.map_err(|error| self.rings.explain(to, error))
    }

    pub(crate) fn recv_on_cpu(
        &mut self,
        from: usize,
        header: &Header,
        bytes: &mut [u8],
        timeout: Duration,
    ) -> Result<()> {
        self.note(false, from, bytes.len());
        let received = self.cpu_ends(from, timeout)?.consumer().recv_with(header, &mut [bytes], timeout);
        received.map(drop).map_err(|error| self.rings.explain(from, error))
    }

    pub(crate) fn send_on_gpu(&mut self, stream: &impl AsStream, to: usize, buffer: &impl Source) -> Result<()> {
        self.note(true, to, buffer.bytes());
        self.gpu_ends(to)?.0.send(stream, buffer).map_err(|error| self.rings.explain(to, error))
    }

    pub(crate) fn recv_on_gpu(&mut self, stream: &impl AsStream, from: usize, buffer: &mut impl Target) -> Result<()> {
        self.note(false, from, buffer.bytes());
        self.gpu_ends(from)?.1.recv_into(stream, buffer).map_err(|error| self.rings.explain(from, error))
    }

    #[inline]
    fn note(&self, is_send: bool, peer: usize, bytes: usize) {
        self.rings.log().note(Act::transfer(is_send, Some(peer), 0, bytes));
    }

    #[inline]
    fn cpu_ends(&mut self, peer: usize, timeout: Duration) -> Result<&mut Channel> {
        self.on_cpu.get_or_try_insert(peer, || self.rings.open(peer, timeout, true, Ok))
    }

    #[inline]
    fn gpu_ends(&mut self, peer: usize) -> Result<&mut (StreamProducer, StreamConsumer)> {
        let drive = |channel: Channel| {
            let (gpu, (to, from)) = (self.rings.gpu().expect("the group is on a GPU"), channel.split());
            let options = StreamOptions::new().timeout(self.timeout);
            let (to, mut from) = (to.for_streams_with(&gpu, options)?, from.for_streams_with(&gpu, options)?);
            self.holds.then(|| from.hold_on_failure()).transpose().map(|_| (to, from))
        };
        self.on_gpu.get_or_try_insert(peer, || self.rings.open(peer, self.timeout, true, drive))
    }

    pub(crate) fn rings(&self) -> &Arc<PairRings> {
        &self.rings
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.timeout
    }

    pub(crate) fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
        for (to, from) in self.on_gpu.0.iter_mut().flatten() {
            to.set_timeout(timeout);
            from.set_timeout(timeout);
        }
    }

    pub(crate) fn hold_on_failure(&mut self) -> Result<()> {
        self.holds = true;
        self.on_gpu.0.iter_mut().flatten().try_for_each(|(_, from)| from.hold_on_failure())
    }

    pub(crate) fn check(&self) -> Result<()> {
        // Each is asked, since that lets its stream go.
        let checked = self
            .on_gpu
            .iter()
            .map(|(peer, (to, from))| to.check().and(from.check()).map_err(|error| self.rings.explain(peer, error)));
        checked.reduce(Result::and).unwrap_or(Ok(()))
    }

    /// On a GPU, as are the next two.
    pub(crate) fn are_in_use(&self) -> bool {
        self.on_gpu.iter().next().is_some()
    }

    pub(crate) fn have_received(&self) -> Result<bool> {
        self.on_gpu.iter().try_fold(true, |all, (_, (_, from))| Ok(all && from.is_done()?))
    }

    pub(crate) fn synchronize(&mut self) -> Result<()> {
        let ends = self.on_gpu.0.iter_mut().flatten();
        ends.map(|(to, from)| to.synchronize().and(from.synchronize())).reduce(Result::and).unwrap_or(Ok(()))
    }

    pub(crate) fn abort(&mut self) {
        self.on_cpu.0.iter_mut().filter_map(Option::take).for_each(|channel| channel.split().0.abort());
        self.on_gpu.0.iter_mut().filter_map(Option::take).for_each(|(to, _from)| to.abort());
        self.rings.abort();
    }
}

impl Drop for Channels {
    fn drop(&mut self) {
        self.rings.end_unless_put_off();
    }
}
