//! Making a pair's two rings, when one of its ranks first needs them.
//!
//! That rank makes both, each on its consumer's GPU, and offers them, so it waits for no other rank. If the two make
//! one at the same moment, a word in the group's page says whose counts.
//!
//! A rank that ends without having used a pair *declines* it in that page.
//! Either it then finds the offers and leaves their ends, or their maker finds the word and leaves those ends for it.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::time::Duration;

use super::watched::Watched;
use crate::cuda::reclaim;
use crate::group::control::{Member, Mesh, Purpose};
use crate::group::log::Log;
use crate::group::plan::{RankInfo, Topic, Topology};
use crate::layout::{Driver, End, STATE_CLOSED, STATE_GAVE_UP};
use crate::memory::{Offer, RingMemory, gain_by_swapping_rows, swap_rows};
use crate::os::lock;
use crate::protocol::leave;
use crate::rendezvous::Shared;
use crate::{Channel, Consumer, Error, Gpu, Producer, Result, RingSpec, wait};

const CPU_SLOTS: usize = 16;
const GPU_SLOTS: usize = 512;
const GPU_SLOT_BYTES: usize = 16 << 10;
/// A call that will not wait for a message must still wait for an offer that is on its way.
const LEAST_PATIENCE: Duration = Duration::from_secs(5);
const ENDS: [End; 2] = [End::PRODUCER, End::CONSUMER];

enum Pair {
    /// Those of `ENDS` that this rank has so far.
    Unused([Option<Shared>; 2]),
    /// The rings are listed if the communicator drives their ends itself.
    InUse(Vec<Watched>),
    Ended(Option<Error>),
}

/// Any thread may use it. It keeps the group's connections open.
pub struct PairRings {
    mesh: Mesh,
    spec: RingSpec,
    gpu: Option<Gpu>,
    /// Empty on the CPU.
    ranks: Vec<RankInfo>,
    pairs: Vec<Mutex<Pair>>,
    is_aborted: AtomicBool,
    is_ending_put_off: AtomicBool,
}

impl PairRings {
    pub(crate) fn new(mesh: &Mesh, topology: &Topology, gpu: Option<Gpu>, ranks: Vec<RankInfo>) -> Self {
        let mut spec = match gpu {
            None => RingSpec::new().slots(CPU_SLOTS),
            Some(_) => RingSpec::new().slots(GPU_SLOTS).slot_bytes(GPU_SLOT_BYTES),
        };
        (spec.gpu, spec.handles) = (gpu.filter(|_| !topology.through_host).map(|gpu| gpu.ordinal()), topology.handles);
        let pairs = (0..topology.size).map(|_| Pair::Unused([None, None]).into()).collect();
        Self { mesh: mesh.clone(), spec, gpu, ranks, pairs, is_aborted: false.into(), is_ending_put_off: false.into() }
    }

    /// A step of the join. If some rank cannot make a ring on another's GPU, each makes its own now.
    pub(crate) fn prepare(&self, timeout: Duration) -> Result<()> {
        let (Some(gpu), Some(_)) = (self.gpu, self.spec.gpu) else { return Ok(()) };
        let (member, is_visible) = (self.mesh.member(), |rank| self.ordinal_of(rank).is_some());
        let can_place = self.spec.handles.is_none() && gpu.has_vmm() && member.peers().all(is_visible);
        if !self.mesh.meet(Topic::Join, u8::from(can_place), timeout)?.contains(&0) {
            return Ok(());
        }
        for end in [End::CONSUMER, End::PRODUCER] {
            for peer in member.peers() {
                let Pair::Unused(ends) = &mut *lock(&self.pairs[peer]) else { continue };
                let attached = self.attach(peer, end)?;
                // Legacy IPC memory must be mapped while its maker lives.
                let region = attached.as_ref().and_then(|attached| attached.memory.gpu_region());
                region.map(|region| region.view_from(&member.name, gpu)).transpose()?;
                ends[usize::from(!end.is_producer())] = attached;
            }
            self.mesh.meet(Topic::Join, (), timeout)?;
        }
        Ok(())
    }

    /// Gives the pair's channel to a caller that drives and ends it. `drive` may hand its ends to the GPU. It works
    /// once for each pair, and also during a capture.
    pub fn lend<T>(&self, peer: usize, timeout: Duration, drive: impl FnOnce(Channel) -> Result<T>) -> Result<T> {
        self.open(peer, timeout, false, drive)
    }

    pub(super) fn open<T>(
        &self,
        peer: usize,
        timeout: Duration,
        is_watched: bool,
        drive: impl FnOnce(Channel) -> Result<T>,
    ) -> Result<T> {
        let (member, timeout) = (self.mesh.member(), timeout.max(LEAST_PATIENCE));
        self.mesh.connection(peer)?;
        if self.mesh.roster().is_inherited() {
            return Err(Error::Forked);
        }
        let _entered = self.gpu.map(|gpu| gpu.enter_aside()).transpose()?;
        reclaim::put_off(|| {
            let late = || member.timed_out(timeout, format!("waiting for {} to make a ring", member.describe(peer)));
            let [outbound, inbound] =
                wait::poll_until(timeout, || self.try_open(peer, is_watched))?.ok_or_else(late)?;
            drive(Channel::from_ends(Producer::new(outbound), Consumer::new(inbound)))
                .inspect_err(|error| *lock(&self.pairs[peer]) = Pair::Ended(Some(error.clone())))
        })
    }

    fn try_open(&self, peer: usize, is_watched: bool) -> Result<Option<[Shared; 2]>> {
        let pair = &mut *lock(&self.pairs[peer]);
        let ends = match pair {
            Pair::Unused(ends) => ends,
            Pair::InUse(_) => return Err(Error::invalid("that pair's channel has been given out")),
            Pair::Ended(error) => return Err(error.clone().unwrap_or_else(|| self.ended_here())),
        };
        for (attached, end) in ends.iter_mut().zip(ENDS).filter(|(attached, _)| attached.is_none()) {
            match self.attach(peer, end) {
                Ok(now) => *attached = now,
                Err(error) => {
                    self.decline(peer, pair, STATE_GAVE_UP, Some(error.clone()));
                    return Err(error);
                }
            }
        }
        let [Some(outbound), Some(inbound)] = ends.clone() else { return Ok(None) };
        let (ends, declined) = ([outbound, inbound], self.declined_by(peer));
        // The rings are on GPUs only if every rank has reached every other's, so both sides answer alike.
        let rings = ends.each_ref().map(|attached| &*attached.memory);
        if gain_by_swapping_rows(rings) {
            swap_rows(rings);
        }
        ends.iter().filter(|_| declined != 0).for_each(|own| leave(&*own.memory, own.end.peer(), declined));
        ends.iter().for_each(|end| self.log().watch_ring(peer, end));
        *pair = Pair::InUse(ends.iter().filter(|_| is_watched).map(Watched::of).collect());
        Ok(Some(ends))
    }

    /// `None` while the peer is about to offer that ring.
    fn attach(&self, peer: usize, end: End) -> Result<Option<Shared>> {
        let (rank, connection) = (self.mesh.member().rank, self.mesh.connection(peer)?);
        let (from, to) = if end.is_producer() { (rank, peer) } else { (peer, rank) };
        let (claim, purpose) = (&self.mesh.roster().host_words(to).rings_claimed[from], self.purpose(to));
        let offer = |(memory, offer)| connection.offer_ring(purpose, memory, &offer, end).map(Some);
        if claim.load(SeqCst) == 0 {
            // The claim comes last, since making a ring can stall behind a kernel that waits for the peer.
            let made = self.make(connection.name(), from, to)?;
            if claim.swap(1, SeqCst) == 0 {
                return offer(made);
            }
        }
        let has_declined = self.declined_by(peer) != 0;
        match connection.open_ring(purpose, end, Duration::ZERO) {
            // It will never offer that one, and a ring that nobody else has will tell this rank why.
            Ok(None) if has_declined => offer(self.make(connection.name(), from, to)?),
            Err(Error::PeerDied { .. }) => offer(self.make(connection.name(), from, to)?),
            opened => opened,
        }
    }

    fn make(&self, name: &str, from: usize, to: usize) -> Result<(RingMemory, Offer)> {
        let place = self.spec.gpu.and_then(|_| self.ordinal_of(to)).filter(|_| self.spec.handles.is_none());
        let (memory, offer) = RingMemory::create_on(name, &self.spec, place)?;
        for (page, rank) in ENDS.map(|end| memory.page(end)).into_iter().zip([from, to]) {
            // So a close need not wait for the other end, and each knows whether to spin or park.
            page.joined.store(1, Release);
            self.ranks.get(rank).inspect(|rank| page.declare(Driver::Stream, &rank.identity));
        }
        Ok((memory, offer))
    }

    fn decline(&self, peer: usize, pair: &mut Pair, state: u64, why: Option<Error>) {
        let Pair::Unused(ends) = pair else { return };
        let rank = self.mesh.member().rank;
        self.mesh.roster().host_words(rank).channels_declined[peer].store(state, SeqCst);
        for ((attached, end), to) in ends.iter_mut().zip(ENDS).zip([peer, rank]) {
            let offered = || self.mesh.connection(peer).ok()?.open_ring(self.purpose(to), end, Duration::ZERO).ok()?;
            attached.take().or_else(offered).inspect(|own| leave(&*own.memory, end, state));
        }
        *pair = Pair::Ended(why);
    }

    /// Ends the pairs that this rank has not used.
    pub fn end(&self, has_failed: bool) {
        let state = if has_failed { STATE_GAVE_UP } else { STATE_CLOSED };
        for peer in self.mesh.member().peers().filter(|_| !self.mesh.roster().is_inherited()) {
            self.decline(peer, &mut lock(&self.pairs[peer]), state, None);
        }
    }

    /// The caller will call `end`, perhaps after the communicator has been dropped.
    pub fn put_off_ending(&self) {
        self.is_ending_put_off.store(true, SeqCst);
    }

    pub(super) fn end_unless_put_off(&self) {
        if !self.is_ending_put_off.load(SeqCst) {
            self.end(std::thread::panicking());
        }
    }

    /// Also ends the waits of the ends that are in use, on whatever thread or stream.
    pub(crate) fn abort(&self) {
        self.is_aborted.store(true, SeqCst);
        self.end(true);
        for (_, end) in self.watched() {
            end.give_up();
            end.note_abort();
        }
    }

    /// The first failure on a GPU of the ends that are in use. It lets their streams go.
    pub(crate) fn check(&self) -> Result<()> {
        let failure_of = |(peer, end): (_, Watched)| Some(self.explain(peer, end.failure()?));
        self.watched().into_iter().filter_map(failure_of).reduce(|first, _| first).map_or(Ok(()), Err)
    }

    /// Turns the error of a ring to or from `peer` into the group's.
    #[cold]
    pub(super) fn explain(&self, peer: usize, error: Error) -> Error {
        match error {
            Error::Closed { .. } | Error::PeerDied { .. } if self.is_aborted.load(SeqCst) => self.ended_here(),
            error => self.mesh.roster().explain(peer, error),
        }
    }

    pub(super) fn gpu(&self) -> Option<Gpu> {
        self.gpu
    }

    #[inline]
    pub fn log(&self) -> &Log {
        self.mesh.log()
    }

    pub(super) fn member(&self) -> &Member {
        self.mesh.member()
    }

    fn watched(&self) -> Vec<(usize, Watched)> {
        let of = |peer: usize| match &*lock(&self.pairs[peer]) {
            Pair::InUse(ends) => ends.iter().map(|end| (peer, end.clone())).collect(),
            _ => vec![],
        };
        self.mesh.member().peers().filter(|_| !self.mesh.roster().is_inherited()).flat_map(of).collect()
    }

    fn ended_here(&self) -> Error {
        self.mesh.check().err().unwrap_or_else(|| self.mesh.member().closed_here())
    }

    fn declined_by(&self, peer: usize) -> u64 {
        self.mesh.roster().host_words(peer).channels_declined[self.mesh.member().rank].load(SeqCst)
    }

    fn ordinal_of(&self, rank: usize) -> Option<usize> {
        Gpu::ordinal_of(&self.ranks[rank].identity.gpu).ok()?
    }

    /// Of the ring on which that rank receives.
    fn purpose(&self, to: usize) -> u64 {
        self.mesh.purpose(Purpose::Channel) | to as u64
    }
}
