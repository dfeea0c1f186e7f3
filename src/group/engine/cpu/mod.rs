//! Collectives between CPU threads. Each pair of ranks moves one piece in a round.

mod expert_rows;
mod experts;
mod link;
mod normalize;
mod reduce;
mod routing;

use std::time::Duration;

use link::{Link, PIECE_BYTES, inbox_bytes};
use reduce::Refill;

use crate::Result;
use crate::group::MOST_RANKS;
use crate::group::control::{ByPeer, Fault, FaultKind, Mesh};
use crate::group::log::Act;
use crate::group::plan::{Call, Exchange, Plan, Span};
use crate::group::window::Window;
use crate::memory::Region;
use crate::os::Bell;
use crate::wait::{self, Interrupted};

/// Some 10 µs of polling before the clock is read, as for a ring.
const SPINS: u32 = 256;

/// Dropping it leaves the group.
pub(crate) struct CpuEngine {
    mesh: Mesh,
    links: ByPeer<Link>,
    /// Of a pre-multiplied sum, or of a combine.
    own_piece: Vec<u64>,
    routings: u32,
    /// The one in hand, as the log has it.
    call: Call,
}

impl CpuEngine {
    /// A step of the join.
    pub fn new(mesh: &Mesh, timeout: Duration) -> Result<Self> {
        let (member, bytes) = (mesh.member(), inbox_bytes(mesh.member().size));
        let inboxes = Window::of_inboxes(mesh, Region::on_host(bytes)?, bytes, timeout)?.on_cpu()?;
        let inbox_of = |rank: usize| (rank, inboxes[rank].clone());
        let links = ByPeer::try_from_fn(member, |peer| Ok(Link::new(inbox_of(member.rank), inbox_of(peer))))?;
        Ok(Self { mesh: mesh.clone(), links, own_piece: Vec::new(), routings: 0, call: Call::default() })
    }

    /// # Safety
    /// What the plan reads must be readable host memory, and what it writes writable.
    #[inline]
    pub unsafe fn run(&mut self, plan: &Plan, timeout: Duration) -> Result<()> {
        self.call = plan.call;
        // SAFETY: the caller's promise.
        let moved = unsafe {
            match &plan.experts {
                Some(switching) => self.switch(switching, &plan.first, timeout),
                None => plan.exchanges().try_for_each(|exchange| self.exchange(exchange, timeout)),
            }
        };
        // Half a collective can be neither finished nor taken back, so every failure ends the group.
        moved.map_err(|fault| {
            self.mesh.roster().fail(Fault { expected: plan.first.expected[fault.culprit], timeout, ..fault })
        })?;
        // SAFETY: the caller's promise, and a plan's arguments have been checked.
        plan.norm.as_ref().inspect(|norm| unsafe { normalize::add_and_normalize(norm) });
        Ok(())
    }

    /// # Safety
    /// As for `run`.
    #[inline]
    unsafe fn exchange(&mut self, exchange: &Exchange, timeout: Duration) -> Result<(), Fault> {
        (0..exchange.pieces(PIECE_BYTES)).try_for_each(|piece| {
            let from = |peer: usize| exchange.sends[peer].cut(piece * PIECE_BYTES, PIECE_BYTES);
            // SAFETY: the caller vouches for the input, and the buffer holds a piece.
            self.send_with(exchange, piece, |peer, buffer| unsafe { contribute(exchange, from(peer), buffer) })?;
            // SAFETY: the caller's promise.
            unsafe { self.receive(exchange, piece, timeout) }
        })
    }

    /// `fill` is given each peer, and the address of its buffer.
    #[inline]
    fn send_with(&mut self, exchange: &Exchange, piece: usize, fill: impl Fn(usize, u64)) -> Result<(), Fault> {
        let roster = self.mesh.roster();
        for peer in peers_in(exchange, piece) {
            roster.departure(peer).map_or(Ok(()), Err)?;
            let link = &mut self.links[peer];
            if !std::mem::take(&mut link.is_filled) {
                fill(peer, link.buffer_to_fill());
            }
            link.stamp(exchange.calls[peer]);
        }
        Bell::ring_all(peers_in(exchange, piece).map(|peer| &roster.host_words(peer).stamps[exchange.rank]));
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
            self.own_piece.resize(PIECE_BYTES / 8, 0);
            sources[exchange.rank] = self.own_piece.as_mut_ptr() as u64;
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
        let absent = || {
            let is_absent = |&other: &usize| other == peer || other > peer && self.links[other].arrival().is_none();
            peers_in(exchange, piece).filter(is_absent).collect()
        };
        let _waiting = roster.log.wait(Act::collective(self.call), absent());
        let poll = |_: &mut _| {
            // A rank whose own part is done may leave. One that still owes a stamp must not hide behind a slow one.
            let mut awaited = peers_in(exchange, piece).filter(|&other| other >= peer);
            let deserter =
                awaited.find_map(|other| roster.departure(other).filter(|_| self.links[other].arrival().is_none()));
            // Another thread of this rank may have given up.
            let trouble = deserter.or_else(|| roster.departure(exchange.rank));
            Ok::<_, Interrupted>(self.links[peer].arrival().map(Ok).or(trouble.map(Err)))
        };
        // Any rank's leaving or death rings it too.
        let outcome = match wait::until(&mut roster.host_words(exchange.rank).stamps[peer].sleeper(), timeout, poll) {
            Ok(Some(outcome)) => outcome,
            Ok(None) => Err(Fault::new(FaultKind::TimedOut, peer, exchange.rank)),
            Err(Interrupted) => Err(Fault::new(FaultKind::Abandoned, peer, exchange.rank)),
        };
        outcome.inspect_err(|_| roster.log.end())
    }
}

impl Drop for CpuEngine {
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
