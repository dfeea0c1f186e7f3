//! Exchanges between CPU threads. An empty message, tagged with its call, announces each piece.
//!
//! The piece lies in the slots of one of the pair's two rings, and the two ranks swap those every round.
//! So a rank fills the buffer that it has just read, which is still in its own cache, and which the other
//! rank leaves alone until the next message.

use std::time::{Duration, Instant};

use super::MOST_RANKS;
use super::call::{Call, Kind};
use super::exchange::{Collective, Exchange, Span};
use super::fault::Fault;
use super::mesh::{ByPeer, Member};
use super::reduce::Refill;
use crate::layout::{End, Status};
use crate::memory::RingMemory;
use crate::protocol::peer_status;
use crate::{Channel, Consumer, Error, Header, Producer, Result, RingSpec};

/// Two ranks are never more than a piece apart, so a send never waits.
const SLOTS: usize = 2;
/// `benches/all_reduce.py` set it.
const PIECE_BYTES: usize = 128 << 10;
const HALVE_FROM: usize = 32 << 10;
const DIRECT_SLOTS: usize = 16;
/// While it waits for one rank, it looks this often whether another has died.
const GLANCE: Duration = Duration::from_millis(25);

struct Link {
    to: Producer,
    from: Consumer,
    /// The addresses to fill and to read in this round.
    buffers: [u64; 2],
    /// The last round's reduction has put this round's piece in place.
    is_filled: bool,
}

impl Link {
    fn new(channel: Channel) -> Result<Self> {
        let (to, from) = channel.split();
        let buffer = |ring: &RingMemory| {
            let has_room = ring.info.slots() * ring.info.slot_bytes() >= PIECE_BYTES;
            let start = ring.host_slot(0).filter(|_| has_room);
            start
                .map(|start| start as u64)
                .ok_or_else(|| Error::corrupt(ring.info.name(), "a ring that holds no piece"))
        };
        let buffers = [buffer(to.core().memory())?, buffer(from.core().memory())?];
        Ok(Self { to, from, buffers, is_filled: false })
    }

    /// The call of the peer's next piece.
    #[inline]
    fn hear(&mut self, timeout: Duration) -> Result<Call> {
        Ok(Call(self.from.recv_into(&mut [], timeout)?.tag().unwrap_or_default()))
    }
}

#[allow(missing_docs)]
pub struct HostLinks {
    pub(super) member: Member,
    links: ByPeer<Link>,
    /// This rank's own piece of a pre-multiplied sum.
    scaled: Vec<u64>,
    broken: Option<Error>,
}

/// The rank whose ring failed, and how.
type Stumble = (usize, Result<Call>);

#[allow(missing_docs)]
impl HostLinks {
    /// Returns each pair's own channel too.
    pub fn join(name: &str, rank: usize, size: usize, timeout: Duration) -> Result<(Self, Vec<Option<Channel>>)> {
        let member = Member::new(name, rank, size)?;
        let channels = member.connect("all", RingSpec::new().slots(SLOTS).slot_bytes(PIECE_BYTES / SLOTS), timeout)?;
        let links = channels.try_map(Link::new)?;
        let mut links = Self { member, links, scaled: Vec::new(), broken: None };
        let sizes = links.all_gather(size as u8, timeout)?;
        if let Some(peer) = sizes.iter().position(|&theirs| usize::from(theirs) != size) {
            let detail = format!("rank {peer} counts {} ranks, and rank {rank} counts {size}", sizes[peer]);
            return Err(Error::Disagreement { group: name.into(), detail });
        }
        let direct = links.member.connect("direct", RingSpec::new().slots(DIRECT_SLOTS), timeout)?;
        Ok((links, direct.0))
    }

    pub(super) fn all_gather<T: bytemuck::Pod>(&mut self, own: T, timeout: Duration) -> Result<Vec<T>> {
        let mut all = vec![own; self.member.size];
        let input = Span { address: &raw const own as u64, len: size_of::<T>() };
        let output = Span { address: all.as_mut_ptr() as u64, len: size_of_val(&*all) };
        let gather = Collective { kind: Kind::AllGather, inputs: &[input], outputs: &[output], ..Collective::BARRIER };
        // SAFETY: both are this function's own.
        unsafe { self.run(&gather, timeout) }.map(|()| all)
    }

    pub fn check(&self) -> Result<()> {
        self.links.iter().try_for_each(|link| link.to.core().refuse_forked())?;
        self.broken.clone().map_or(Ok(()), Err)
    }

    /// # Safety
    /// The inputs must be readable host memory, and the outputs writable.
    pub unsafe fn run(&mut self, collective: &Collective, timeout: Duration) -> Result<()> {
        self.check()?;
        let (first, second) = collective.plan(self.member.rank, self.member.size, HALVE_FROM)?;
        for exchange in [&first].into_iter().chain(&second) {
            for piece in 0..exchange.pieces(PIECE_BYTES) {
                // SAFETY: the caller's promise.
                let moved = unsafe { self.send(exchange, piece).and_then(|()| self.receive(exchange, piece, timeout)) };
                moved.map_err(|stumble| self.fail(exchange, stumble, timeout))?;
            }
        }
        Ok(())
    }

    pub fn abort(&mut self) {
        self.links.iter().for_each(|link| [link.to.core(), link.from.core()].into_iter().for_each(|end| end.give_up()));
    }

    unsafe fn send(&mut self, exchange: &Exchange, piece: usize) -> Result<(), Stumble> {
        for peer in meeting(exchange, piece) {
            let from = exchange.sends[peer].cut(piece * PIECE_BYTES, PIECE_BYTES);
            let send = |link: &mut Link| {
                if !std::mem::take(&mut link.is_filled) {
                    // SAFETY: the caller vouches for the input, and the buffer holds a piece.
                    unsafe { contribute(exchange, from, link.buffers[0]) };
                }
                // FILLED: the piece, and the reads of the last, come before the message's stamp.
                link.to.send_with(&Header::bytes(0).with_tag(exchange.calls[peer].0), &[], Duration::ZERO)
            };
            self.links.of(peer).and_then(send).map_err(|error| (peer, Err(error)))?;
        }
        Ok(())
    }

    unsafe fn receive(&mut self, exchange: &Exchange, piece: usize, timeout: Duration) -> Result<(), Stumble> {
        let cut = |span: Span| span.cut(piece * PIECE_BYTES, PIECE_BYTES);
        let (own, output) = (cut(exchange.sends[exchange.rank]), cut(exchange.receives[exchange.rank]));
        let mut sources = [own.address; MOST_RANKS];
        let (mut refills, mut refilled) = ([Refill::default(); MOST_RANKS], 0);
        for peer in meeting(exchange, piece) {
            let found = self.hear(peer, meeting(exchange, piece).filter(|&later| later > peer), timeout)?;
            if found != exchange.expected[peer] {
                return Err((peer, Ok(found)));
            }
            let link = self.links.of(peer).map_err(|error| (peer, Err(error)))?;
            sources[peer] = link.buffers[1];
            link.buffers.reverse();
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

    #[inline]
    fn hear(&mut self, peer: usize, later: impl Iterator<Item = usize>, timeout: Duration) -> Result<Call, Stumble> {
        match self.links.of(peer).and_then(|link| link.hear(timeout.min(GLANCE))) {
            Err(Error::TimedOut { .. }) if timeout > GLANCE => self.hear_patiently(peer, later.collect(), timeout),
            heard => heard.map_err(|error| (peer, Err(error))),
        }
    }

    #[cold]
    fn hear_patiently(&mut self, peer: usize, later: Vec<usize>, timeout: Duration) -> Result<Call, Stumble> {
        let started = Instant::now();
        loop {
            for &other in &later {
                let look = |link: &mut Link| {
                    let has_left = peer_status(link.from.core().memory(), End::CONSUMER).is_err();
                    if has_left { link.from.peek(Duration::ZERO).map(drop) } else { Ok(()) }
                };
                self.links.of(other).and_then(look).map_err(|error| (other, Err(error)))?;
            }
            let left = (timeout - GLANCE).saturating_sub(started.elapsed());
            match self.links.of(peer).and_then(|link| link.hear(left.min(GLANCE))) {
                Err(Error::TimedOut { .. }) if left > GLANCE => {}
                heard => return heard.map_err(|error| (peer, Err(error))),
            }
        }
    }

    /// Half a collective can be neither finished nor taken back, so every failure ends the group.
    #[cold]
    fn fail(&mut self, exchange: &Exchange, (culprit, found): Stumble, timeout: Duration) -> Error {
        let expected = exchange.expected[culprit];
        let status = match found {
            Ok(_) => Status::Mismatch,
            Err(Error::Closed { .. }) => Status::Closed,
            Err(Error::PeerDied { .. }) => Status::PeerDied,
            Err(Error::TimedOut { .. }) => Status::TimedOut,
            Err(Error::Interrupted) => Status::Aborted,
            _ => Status::Corrupt,
        };
        let fault = Fault { status, culprit, expected, found: found.unwrap_or_default(), timeout };
        self.links.iter().for_each(|link| fault.write(link.to.core().page()));
        self.abort();
        let error = fault.explain(&self.member, |rank| Some(self.links.0.get(rank)?.as_ref()?.from.core().memory()));
        self.broken.insert(error).clone()
    }
}

#[inline]
fn meeting(exchange: &Exchange, piece: usize) -> impl Iterator<Item = usize> {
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
