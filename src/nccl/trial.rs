//! Checks each kind of call against NCCL's, and times both, on the program's own communicator.
//!
//! The ranks meet before every use of NCCL, with no timeout. So all make the same calls of it even if one of them fails,
//! and the program finds its communicator in step.

use std::time::Duration;

use half::bf16;

use super::api::{BF16, Comm, IN_PROGRESS, Nccl, SUM};
use super::call::Call;
use super::costs::{Cost, Costs, KINDS, LENGTHS, LONGEST, Row};
use super::say_once;
use crate::cuda::{Event, OwnStream, Scratch, call};
use crate::group::{Collective, Communicator, Kind, Task, Topic, mix};
use crate::{Gpu, RawStream, Result, wait};

/// A library is timed over about this many µs of calls, within these counts.
const TIMED_US: f32 = 400.0;
const CALLS: (usize, usize) = (1, 16);
const WINDING_DOWN: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
enum Library {
    Ours,
    Nccl,
}

pub(super) struct Trial<'a> {
    nccl: &'a Nccl,
    comm: Comm,
    group: Communicator,
    timeout: Duration,
    stream: OwnStream,
    /// The input, and then the output.
    memory: Scratch,
    /// Each library's output.
    results: [Vec<u8>; 2],
}

impl<'a> Trial<'a> {
    /// # Safety
    /// `comm` has the ranks of `group` on `gpu`, and nothing else uses it meanwhile.
    pub unsafe fn new(nccl: &'a Nccl, comm: Comm, group: Communicator, gpu: Gpu, timeout: Duration) -> Result<Self> {
        // Sums of such values are exact in any order.
        let (values, seed) = ([0u8, 1, 2, 3, 4, 5, 6, 7].map(bf16::from), (group.member().rank as u64) << 32);
        let quads = (0..LONGEST as u64 / 8)
            .map(|at| [52, 55, 58, 61].map(|bit| values[(mix(mix(seed | at)) >> bit) as usize % 8]));
        let memory = Scratch::new(gpu, 2 * LONGEST, bytemuck::cast_slice(&Vec::from_iter(quads)))?;
        Ok(Self { nccl, comm, group, timeout, stream: OwnStream::new(gpu)?, memory, results: Default::default() })
    }

    /// Every rank calls it, and gets the same costs.
    pub fn run(mut self) -> Result<(Communicator, Costs)> {
        let mut costs = Costs([[Cost::UNCHECKED; _]; _]);
        let Err(error) = KINDS.into_iter().zip(&mut costs.0).try_for_each(|(kind, row)| self.try_kind(kind, row))
        else {
            return Ok((self.group, costs));
        };
        self.group.abort();
        let is_idle =
            || Ok(self.stream.gpu.enter_aside().is_ok_and(|_entered| self.stream.handle.is_idle()).then_some(()));
        if !matches!(wait::interrupt::uninterrupted(|| wait::poll_until(WINDING_DOWN, is_idle)), Ok(Some(()))) {
            // NCCL's kernels wait for a rank that has gone, and a free would wait for them.
            std::mem::forget(self);
        }
        Err(error)
    }

    fn try_kind(&mut self, kind: Kind, row: &mut Row) -> Result<()> {
        if kind == Kind::AllToAll && !self.nccl.has_all_to_all() {
            return Ok(());
        }
        let (_entered, mut calls) = (self.stream.gpu.enter_aside()?, CALLS.1);
        for (len, cost) in LENGTHS.into_iter().zip(row) {
            let call = self.call(kind, len);
            self.meet([0.0; 3])?;
            self.fetch_result(Library::Nccl, &call, len)?;
            self.fetch_result(Library::Ours, &call, len)?;
            let differs = f32::from(u8::from(self.results[0] != self.results[1]));
            let ours = self.time(Library::Ours, &call, calls)?;
            self.meet([0.0; 3])?;
            let nccl = self.time(Library::Nccl, &call, calls)?;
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
        let all = self.group.mesh().meet(Topic::Join, own, Duration::MAX)?;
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
        // SAFETY: `new`'s caller vouches for the communicator, and the buffers are this trial's.
        let mut status = unsafe { call.forward(self.nccl, std::ptr::null()) };
        wait::poll_until(Duration::MAX, || {
            if status == IN_PROGRESS {
                // SAFETY: as above.
                status = unsafe { self.nccl.state_of(self.comm) };
            }
            self.check().map(|()| (status != IN_PROGRESS).then_some(()))
        })?;
        self.nccl.outcome(call.kind.name(), status)
    }

    fn submit(&mut self, call: Collective) -> Result<()> {
        // SAFETY: the group may outlive the stream, and the memory is kept until the work has run.
        unsafe {
            let stream = RawStream::short_lived(self.stream.handle.0.cast());
            self.group.submit(&[Task::Collective(call)], &stream, self.timeout)
        }
    }

    /// NCCL's kernels have no deadline, so a failure of any rank ends it.
    fn wait(&self) -> Result<()> {
        wait::for_gpu(|| self.check().and_then(|()| self.stream.handle.is_done())).and_then(|()| self.check())
    }

    fn check(&self) -> Result<()> {
        self.group.mesh().first_cause().map_or(Ok(()), Err)
    }
}
