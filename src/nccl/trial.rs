//! Checks each kind of call against NCCL's, and times both.
//!
//! It has a communicator of its own, so the program's neither keeps the buffers of calls that it never makes, nor suffers
//! from a failure here.

use half::bf16;

use super::api::{BF16, Comm, Config, IN_PROGRESS, Nccl, SUM, Status, UniqueId};
use super::call::Call;
use super::costs::{Cost, Costs, KINDS, LENGTHS, LONGEST, Row};
use super::{SET_UP, from_first_rank, say_once};
use crate::cuda::{Event, OwnStream, Scratch, call};
use crate::group::{Collective, Communicator, Kind, Member, Task, Topic, mix};
use crate::{Gpu, RawStream, Result, wait};

/// A library is timed over about this many µs of calls, within these counts.
const TIMED_US: f32 = 400.0;
const CALLS: (usize, usize) = (1, 16);

#[derive(Clone, Copy)]
enum Library {
    Ours,
    Nccl,
}

struct Trial<'a> {
    nccl: &'a Nccl,
    /// Zero until NCCL has made it.
    comm: Comm,
    group: &'a mut Communicator,
    stream: OwnStream,
    /// The input, and then the output.
    memory: Scratch,
    /// Each library's output.
    results: [Vec<u8>; 2],
}

/// Every rank calls it, and gets the same costs.
pub(super) fn run(nccl: &Nccl, group: &mut Communicator, gpu: Gpu, max_blocks: Option<u32>) -> Result<Costs> {
    // NCCL takes the GPU whose context is current.
    let _entered = gpu.enter_aside()?;
    // Sums of such values are exact in any order.
    let (values, seed) = ([0u8, 1, 2, 3, 4, 5, 6, 7].map(bf16::from), (group.member().rank as u64) << 32);
    let quad = |at| [52, 55, 58, 61].map(|bit| values[(mix(mix(seed | at)) >> bit) as usize % 8]);
    let memory =
        Scratch::new(gpu, 2 * LONGEST, bytemuck::cast_slice(&Vec::from_iter((0..LONGEST as u64 / 8).map(quad))))?;
    let mut trial = Trial { nccl, comm: 0, group, stream: OwnStream::new(gpu)?, memory, results: Default::default() };
    let mut costs = Costs([[Cost::UNCHECKED; _]; _]);
    let mut rows = KINDS.into_iter().zip(&mut costs.0);
    let outcome = trial.join(max_blocks).and_then(|()| rows.try_for_each(|(kind, row)| trial.try_kind(kind, row)));
    if outcome.is_err() {
        trial.group.abort();
    }
    let end = if outcome.is_ok() { Nccl::ncclCommDestroy } else { Nccl::ncclCommAbort };
    // SAFETY: it is null, which NCCL allows, or is not used again.
    unsafe { end(nccl, trial.comm) };
    // No kernel waits any more, and the memory must outlast them.
    trial.stream.handle.synchronize().and(outcome).map(|()| costs)
}

impl Trial<'_> {
    fn join(&mut self, max_blocks: Option<u32>) -> Result<()> {
        let (&Member { rank, size, .. }, mut id) = (self.group.member(), UniqueId([0; _]));
        if rank == 0 {
            // SAFETY: `id` outlives the call.
            self.nccl.outcome("ncclGetUniqueId", unsafe { self.nccl.ncclGetUniqueId(&mut id) })?;
        }
        let (id, rank, size) = (from_first_rank(self.group.mesh(), id)?, rank as i32, size as i32);
        // SAFETY: the handle and the configuration outlive the call.
        let status = unsafe {
            match max_blocks.map(Config::capped) {
                Some(config) => self.nccl.ncclCommInitRankConfig(&mut self.comm, size, id, rank, &config),
                None => self.nccl.ncclCommInitRank(&mut self.comm, size, id, rank),
            }
        };
        self.settle("ncclCommInitRank", status)
    }

    /// The environment can make every communicator one that does not block.
    fn settle(&self, function: &str, mut status: Status) -> Result<()> {
        wait::poll_until(SET_UP, || {
            if status == IN_PROGRESS {
                // SAFETY: only a communicator that has been made gives that.
                status = unsafe { self.nccl.state_of(self.comm) };
            }
            self.check().map(|()| (status != IN_PROGRESS).then_some(()))
        })?;
        self.nccl.outcome(function, status)
    }

    fn try_kind(&mut self, kind: Kind, row: &mut Row) -> Result<()> {
        if kind == Kind::AllToAll && !self.nccl.has_all_to_all() {
            return Ok(());
        }
        let mut calls = CALLS.1;
        for (len, cost) in LENGTHS.into_iter().zip(row) {
            let call = self.call(kind, len);
            self.fetch_result(Library::Nccl, &call, len)?;
            self.fetch_result(Library::Ours, &call, len)?;
            let differs = f32::from(u8::from(self.results[0] != self.results[1]));
            let (ours, nccl) = (self.time(Library::Ours, &call, calls)?, self.time(Library::Nccl, &call, calls)?);
            let [ours, nccl, 0.0] = self.meet([ours, nccl, differs])? else {
                say_once(format_args!("NCCL keeps {}, since the two results of {len} bytes differ here", kind.name()));
                return Ok(());
            };
            (*cost, calls) = (Cost { ours, nccl }, ((TIMED_US / ours.max(nccl)) as usize).clamp(CALLS.0, CALLS.1));
        }
        Ok(())
    }

    /// The largest of each that any rank has said.
    fn meet(&self, own: [f32; 3]) -> Result<[f32; 3]> {
        let all = self.group.mesh().meet(Topic::Join, own, SET_UP)?;
        Ok(std::array::from_fn(|at| all.iter().map(|said| said[at]).fold(0.0, f32::max)))
    }

    fn call(&self, kind: Kind, len: usize) -> Call {
        let parts = if kind == Kind::AllReduce || kind.has_root() { 1 } else { self.group.member().size };
        let (from, stream) = (self.memory.address as usize, self.stream.handle.0.addr());
        let count = len / parts / 256 * 128;
        Call { kind, from, to: from + LONGEST, count, dtype: BF16, op: SUM, root: 0, comm: self.comm, stream }
    }

    fn fetch_result(&mut self, library: Library, call: &Call, len: usize) -> Result<()> {
        // SAFETY: the output has room for the longest call.
        unsafe { call!(cuMemsetD8Async(call.to as u64, 0xff, len, self.stream.handle.0)) }?;
        self.launch(library, call)?;
        self.wait()?;
        let result = &mut self.results[library as usize];
        result.resize(len, 0);
        // SAFETY: as above.
        unsafe { self.stream.gpu.read(call.to as u64, result) }
    }

    fn time(&mut self, library: Library, call: &Call, calls: usize) -> Result<f32> {
        let (gpu, stream) = (self.stream.gpu, self.stream.handle);
        let (before, after, pause) = (Event::timed(gpu)?, Event::timed(gpu)?, stream.pause()?);
        self.submit(Collective::BARRIER)?;
        before.record(stream)?;
        (0..calls).try_for_each(|_| self.launch(library, call))?;
        after.record(stream)?;
        drop(pause);
        self.wait()?;
        Ok(after.since(&before)?.as_secs_f32() * 1e6 / calls as f32)
    }

    fn launch(&mut self, library: Library, call: &Call) -> Result<()> {
        let (rank, size) = (self.group.member().rank, self.group.member().size);
        if let Library::Ours = library {
            return self.submit(call.translate(rank, size).expect("it is of a kind that is served").collective());
        }
        // SAFETY: the communicator and the buffers are this trial's.
        self.settle(call.kind.name(), unsafe { call.forward(self.nccl, std::ptr::null()) })
    }

    fn submit(&mut self, call: Collective) -> Result<()> {
        // SAFETY: the group may outlive the stream, and the memory is kept until the work has run.
        unsafe {
            let stream = RawStream::short_lived(self.stream.handle.0.cast());
            self.group.submit(&[Task::Collective(call)], &stream, SET_UP)
        }
    }

    /// NCCL's kernels have no deadline.
    fn wait(&self) -> Result<()> {
        let is_done = || self.check().and_then(|()| Ok(self.stream.handle.is_done()?.then_some(())));
        let late = || self.group.member().timed_out(SET_UP, "as it compared a call with NCCL's".into());
        wait::poll_until(SET_UP, is_done)?.ok_or_else(late).and_then(|()| self.check())
    }

    fn check(&self) -> Result<()> {
        self.group.mesh().first_cause().map_or(Ok(()), Err)
    }
}
