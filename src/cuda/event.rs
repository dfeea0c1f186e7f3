use std::time::Duration;

use cudarc::driver::sys;

use super::{CaptureState, Gpu, StreamHandle, Symbol, call, outcome, status_of};
use crate::os::fork::ParentOnly;
use crate::{Error, Result};

/// Orders one stream's later work after another's earlier work.
pub(crate) struct Event(ParentOnly<Owned>);

struct Owned(Gpu, sys::CUevent);

// SAFETY: the driver's event calls are thread-safe.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}

impl Event {
    pub fn new(gpu: Gpu) -> Result<Self> {
        Self::with(gpu, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    pub fn timed(gpu: Gpu) -> Result<Self> {
        Self::with(gpu, sys::CUevent_flags::CU_EVENT_DEFAULT)
    }

    /// Both are `timed`, and have passed.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        // cudarc declares it under a name that depends on the CUDA release, and every driver has this one.
        static ELAPSED: Symbol = Symbol::new("cuEventElapsedTime");
        type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> sys::CUresult;
        let mut ms = 0.0;
        // SAFETY: those are its parameters, and both events are alive.
        let status = unsafe { ELAPSED.get::<Elapsed>().map(|elapsed| elapsed(&mut ms, earlier.0.1, self.0.1)) };
        outcome("cuEventElapsedTime", status.unwrap_or(sys::CUresult::CUDA_ERROR_NOT_FOUND))?;
        Ok(Duration::from_secs_f32(ms.max(0.0) / 1e3))
    }

    fn with(gpu: Gpu, flags: sys::CUevent_flags) -> Result<Self> {
        let _entered = gpu.enter_aside()?;
        let mut event = std::ptr::null_mut();
        // SAFETY: `event` outlives the call.
        unsafe { call!(cuEventCreate(&mut event, flags as u32)) }?;
        Ok(Self(ParentOnly::new(Owned(gpu, event))))
    }

    /// One that passes after all the work that this process has queued on `gpu`. It spoils any capture there.
    pub fn after_all_work(gpu: Gpu) -> Result<Self> {
        Self::check_can_follow_all_work()?;
        Self::new(gpu).and_then(|event| event.follow_all_work().map(|()| event))
    }

    /// Makes it such a one.
    pub fn follow_all_work(&self) -> Result<()> {
        let (record, _entered) = (context_recorder()?, self.gpu().enter_aside()?);
        // SAFETY: the context and the event are alive.
        outcome("cuCtxRecordEvent", unsafe { record(self.gpu().context(), self.0.1) })
    }

    pub fn gpu(&self) -> Gpu {
        self.0.0
    }

    /// As `has_passed`, in any context. A GPU that has failed runs nothing any more, so that counts too.
    pub fn is_over(&self) -> bool {
        self.gpu().enter_aside().and_then(|_entered| self.has_passed()).unwrap_or(true)
    }

    pub fn check_can_follow_all_work() -> Result<()> {
        context_recorder().map(drop)
    }

    /// The GPU's context must be current, here and below.
    pub fn record(&self, stream: StreamHandle) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        unsafe { call!(cuEventRecord(self.0.1, stream.0)) }
    }

    /// One that was never recorded has passed.
    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        super::driver::is_done("cuEventQuery", unsafe { status_of!(cuEventQuery(self.0.1)) })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { call!(cuEventSynchronize(self.0.1)) }
    }

    pub fn chain(&self, earlier: StreamHandle, later: StreamHandle) -> Result<()> {
        self.record(earlier).and_then(|()| self.precede(later))
    }

    pub fn precede(&self, later: StreamHandle) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        unsafe { call!(cuStreamWaitEvent(later.0, self.0.1, 0)) }
    }

    /// Makes each replay of `stream`'s capture wait for it here, and record it behind what the result follows.
    pub fn join_replays(&self, stream: StreamHandle) -> Result<RecordNode> {
        let (external, mut node) = (sys::CUevent_wait_flags::CU_EVENT_WAIT_EXTERNAL as u32, std::ptr::null_mut());
        // SAFETY: the event and the stream are alive.
        unsafe { call!(cuStreamWaitEvent(stream.0, self.0.1, external)) }?;
        let graph = stream.capture()?.graph;
        // SAFETY: the graph lives while it is captured, and `node` outlives the call.
        unsafe { call!(cuGraphAddEventRecordNode(&mut node, graph as _, std::ptr::null(), 0, self.0.1)) }?;
        let mut record = RecordNode { node: node.addr(), behind: vec![] };
        record.follow(stream).map(|()| record)
    }
}

/// A graph's node that records an event. No captured work waits for it.
pub(crate) struct RecordNode {
    node: usize,
    behind: Vec<usize>,
}

impl RecordNode {
    /// Moves it behind the work so far of `stream`, which is in the same capture.
    pub fn follow(&mut self, stream: StreamHandle) -> Result<()> {
        let (CaptureState { graph, frontier, .. }, node) = (stream.capture()?, self.node as sys::CUgraphNode);
        let plain = std::ptr::null();
        while let Some(old) = self.behind.pop() {
            // SAFETY: both are nodes of that graph, which keeps them while it is captured.
            unsafe { call!(cuGraphRemoveDependencies_v2(graph as _, &(old as sys::CUgraphNode), &node, plain, 1)) }?;
        }
        frontier.into_iter().try_for_each(|new| {
            // SAFETY: as above.
            unsafe { call!(cuGraphAddDependencies_v2(graph as _, &(new as sys::CUgraphNode), &node, plain, 1)) }
                .map(|()| self.behind.push(new))
        })
    }
}

type ContextRecorder = unsafe extern "C" fn(sys::CUcontext, sys::CUevent) -> sys::CUresult;

/// The oldest driver that we support lacks it.
fn context_recorder() -> Result<ContextRecorder> {
    static FOUND: Symbol = Symbol::new("cuCtxRecordEvent");
    // SAFETY: that is the function's type.
    unsafe { FOUND.get() }.ok_or_else(|| Error::no_gpu("that needs a driver for CUDA 12.5 or later"))
}

impl Drop for Owned {
    fn drop(&mut self) {
        let _entered = self.0.enter_aside();
        // SAFETY: this value owns it. The driver keeps it until pending waits on it are done.
        _ = unsafe { call!(cuEventDestroy_v2(self.1)) };
    }
}
