//! Collectives between CPU threads. Each pair of ranks moves one piece in a round.

mod link;
mod normalize;
mod sleep;

use std::time::Duration;

use link::{Link, PIECE_BYTES, inbox_bytes};
use sleep::UntilStamp;

use super::MOST_RANKS;
use super::call::{Call, Kind};
use super::exchange::{Collective, Exchange, Span};
use super::fault::{Fault, FaultKind};
use super::member::{ByPeer, Member};
use super::mesh::Mesh;
use super::reduce::Refill;
use super::rms_norm::RmsNorm;
use crate::memory::Region;
use crate::wait::{self, Interrupted};
use crate::{Channel, Error, Result, RingSpec};

/// `benches/all_reduce.py` set it.
const TWO_SHOT_FROM: usize = 32 << 10;
/// Some 10 µs of polling before the clock is read, as for a ring.
const SPINS: u32 = 256;
const CHANNEL_SLOTS: usize = 16;

/// Dropping it leaves the group.
pub(crate) struct HostCollectives {
    pub mesh: Mesh,
    links: ByPeer<Link>,
    /// This rank's own piece of a pre-multiplied sum.
    scaled: Vec<u64>,
    /// How many have run to their end.
    pub completed: u64,
}

impl HostCollectives {
    /// On a mesh that has no collectives yet. The caller ends the join with `Mesh::finish_set_up`.
    pub fn on(mesh: Mesh, timeout: Duration) -> Result<Self> {
        let links = mesh.set_up(|| {
            let Member { name, rank, size, .. } = mesh.member();
            let on_host = |region: &Region| {
                region.mapping().cloned().ok_or_else(|| Error::corrupt(name, "an inbox that is not in host memory"))
            };
            let (own, offer) = Region::on_host(inbox_bytes(*size))?;
            let inboxes = mesh.share_inbox(offer, inbox_bytes(*size), timeout)?;
            inboxes.try_map(|peer, theirs| Ok(Link::new((*rank, on_host(&own)?), (peer, on_host(&theirs)?))))
        })?;
        Ok(Self { mesh, links, scaled: Vec::new(), completed: 0 })
    }

    /// A step of the set-up, for a group that has `send` and `recv`.
    pub fn make_channels(&self, timeout: Duration) -> Result<ByPeer<Channel>> {
        self.mesh.make_channels(RingSpec::new().slots(CHANNEL_SLOTS), timeout)
    }

    pub(super) fn all_gather<T: bytemuck::Pod>(&mut self, own: T, timeout: Duration) -> Result<Vec<T>> {
        let mut all = vec![own; self.mesh.member().size];
        let input = Span { address: &raw const own as u64, len: size_of::<T>() };
        let output = Span { address: all.as_mut_ptr() as u64, len: size_of_val(&*all) };
        let gather = Collective { kind: Kind::AllGather, inputs: &[input], outputs: &[output], ..Collective::BARRIER };
        // SAFETY: both are this function's own.
        unsafe { self.run(&gather, timeout) }.map(|()| all)
    }

    /// # Safety
    /// The inputs must be readable host memory, and the outputs writable.
    pub unsafe fn run(&mut self, collective: &Collective, timeout: Duration) -> Result<()> {
        self.mesh.check()?;
        let &Member { rank, size, .. } = self.mesh.member();
        let (first, second) = collective.plan(rank, size, TWO_SHOT_FROM)?;
        // SAFETY: the caller's promise.
        unsafe { self.carry_out(&first, second.as_ref(), timeout) }
    }

    /// # Safety
    /// As for `run`, where the weight is an input and the residual an output.
    pub unsafe fn run_rms_norm(&mut self, norm: &RmsNorm, timeout: Duration) -> Result<()> {
        self.mesh.check()?;
        let &Member { rank, size, .. } = self.mesh.member();
        let (first, second) = norm.plan(rank, size, TWO_SHOT_FROM)?;
        // SAFETY: the caller's promise.
        unsafe { self.carry_out(&first, second.as_ref(), timeout) }?;
        // SAFETY: the caller's promise, and the plan has passed.
        unsafe { normalize::add_and_normalize(norm) };
        Ok(())
    }

    /// # Safety
    /// As for `run`.
    #[inline]
    unsafe fn carry_out(&mut self, first: &Exchange, second: Option<&Exchange>, timeout: Duration) -> Result<()> {
        for exchange in [first].into_iter().chain(second) {
            for piece in 0..exchange.pieces(PIECE_BYTES) {
                // SAFETY: the caller's promise.
                let sent = unsafe { self.send(exchange, piece) };
                // SAFETY: the caller's promise.
                let moved = sent.and_then(|()| unsafe { self.receive(exchange, piece, timeout) });
                // Half a collective can be neither finished nor taken back, so every failure ends the group.
                moved.map_err(|fault| {
                    self.mesh.roster().fail(Fault { expected: exchange.expected[fault.culprit], timeout, ..fault })
                })?;
            }
        }
        self.completed += 1;
        Ok(())
    }

    /// # Safety
    /// As for `run`.
    unsafe fn send(&mut self, exchange: &Exchange, piece: usize) -> Result<(), Fault> {
        let roster = self.mesh.roster();
        for peer in peers_in(exchange, piece) {
            roster.departure(peer).map_or(Ok(()), Err)?;
            let link = &mut self.links[peer];
            if !std::mem::take(&mut link.is_filled) {
                let from = exchange.sends[peer].cut(piece * PIECE_BYTES, PIECE_BYTES);
                // SAFETY: the caller vouches for the input, and the buffer holds a piece.
                unsafe { contribute(exchange, from, link.buffer_to_fill()) };
            }
            link.stamp(exchange.calls[peer]);
        }
        sleep::wake(roster, peers_in(exchange, piece));
        Ok(())
    }

    /// # Safety
    /// As for `run`.
    unsafe fn receive(&mut self, exchange: &Exchange, piece: usize, timeout: Duration) -> Result<(), Fault> {
        let cut = |span: Span| span.cut(piece * PIECE_BYTES, PIECE_BYTES);
        let (own, output) = (cut(exchange.sends[exchange.rank]), cut(exchange.receives[exchange.rank]));
        let mut sources = [own.address; MOST_RANKS];
        let (mut refills, mut refilled) = ([Refill::default(); MOST_RANKS], 0);
        for peer in peers_in(exchange, piece) {
            let found = self.await_stamp(exchange, piece, peer, timeout)?;
            if found != exchange.expected[peer] {
                return Err(Fault { found, ..Fault::new(FaultKind::Mismatch, peer, exchange.rank) });
            }
            let link = &mut self.links[peer];
            sources[peer] = link.finish_round();
            let next = exchange.sends[peer].cut((piece + 1) * PIECE_BYTES, PIECE_BYTES);
            match exchange.reduction {
                None => {
                    let to = cut(exchange.receives[peer]);
                    // SAFETY: the caller vouches for the output, and the buffer holds a piece.
                    unsafe { copy(Span { address: sources[peer], len: to.len }, to.address) };
                }
                Some(reduction) if reduction.factor().is_none() && [next.len, output.len] == [PIECE_BYTES; 2] => {
                    refills[refilled] = Refill { from: next.address, to: sources[peer] };
                    (refilled, link.is_filled) = (refilled + 1, true);
                }
                Some(_) => {}
            }
        }
        let Some(reduction) = exchange.reduction else {
            // SAFETY: the caller vouches for both, and the plan gave them one length.
            unsafe { copy(own, output.address) };
            return Ok(());
        };
        if reduction.factor().is_some() {
            self.scaled.resize(PIECE_BYTES / 8, 0);
            sources[exchange.rank] = self.scaled.as_mut_ptr() as u64;
            // SAFETY: the caller vouches for the input, and a piece fits.
            unsafe { contribute(exchange, own, sources[exchange.rank]) };
        }
        // SAFETY: every rank takes part in a piece that has an output, and buffers are aligned. The plan lets
        // this piece's output overlap only the same piece of an input, not the next.
        unsafe { reduction.apply(&sources[..exchange.size], None, output, &refills[..refilled]) };
        Ok(())
    }

    /// The call with which `peer` has stamped this round.
    #[inline]
    fn await_stamp(&self, exchange: &Exchange, piece: usize, peer: usize, timeout: Duration) -> Result<Call, Fault> {
        let link = &self.links[peer];
        for _ in 0..SPINS {
            if let Some(call) = link.arrival() {
                return Ok(call);
            }
            std::hint::spin_loop();
        }
        self.await_patiently(exchange, piece, peer, timeout)
    }

    #[cold]
    fn await_patiently(
        &self,
        exchange: &Exchange,
        piece: usize,
        peer: usize,
        timeout: Duration,
    ) -> Result<Call, Fault> {
        let roster = self.mesh.roster();
        let poll = |_: &mut UntilStamp| {
            // A rank whose own part is done may leave. One that still owes a stamp must not hide behind a slow one.
            let mut awaited = peers_in(exchange, piece).filter(|&other| other >= peer);
            let deserter =
                awaited.find_map(|other| roster.departure(other).filter(|_| self.links[other].arrival().is_none()));
            // Another thread of this rank may have given up.
            let trouble = deserter.or_else(|| roster.departure(exchange.rank));
            Ok::<_, Interrupted>(self.links[peer].arrival().map(Ok).or(trouble.map(Err)))
        };
        match wait::until(&mut UntilStamp::new(roster, peer), timeout, poll) {
            Ok(Some(outcome)) => outcome,
            Ok(None) => Err(Fault::new(FaultKind::TimedOut, peer, exchange.rank)),
            Err(Interrupted) => Err(Fault::new(FaultKind::Abandoned, peer, exchange.rank)),
        }
    }
}

impl Drop for HostCollectives {
    fn drop(&mut self) {
        self.mesh.leave();
    }
}

/// The ranks that this one has a round with for that piece.
#[inline]
fn peers_in(exchange: &Exchange, piece: usize) -> impl Iterator<Item = usize> {
    exchange.peers().filter(move |&peer| piece < exchange.pieces_with(peer, PIECE_BYTES))
}

/// # Safety
/// `from` must be readable, and `to` writable for its length and aligned as it is.
unsafe fn contribute(exchange: &Exchange, from: Span, to: u64) {
    match exchange.reduction.filter(|reduction| reduction.factor().is_some()) {
        // SAFETY: the caller's promise.
        Some(scaling) => unsafe { scaling.apply(&[from.address], scaling.factor(), Span { address: to, ..from }, &[]) },
        // SAFETY: the caller's promise.
        None => unsafe { copy(from, to) },
    }
}

/// # Safety
/// `from` must be readable, and `to` writable for its length.
unsafe fn copy(from: Span, to: u64) {
    if from.len > 0 && from.address != to {
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy(from.address as *const u8, to as *mut u8, from.len) }
    }
}
