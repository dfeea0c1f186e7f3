//! Hooks for this repository's Python package and libraries for C. They may change in any release.

pub use crate::assembly::{Assembler, Leeway as AssemblyLeeway, Path as KeyPath, Supplier, Wanted};
pub use crate::cuda::mapped_gpu_bytes;
pub use crate::cuda::reclaim::{note_capture, watch_captures};
pub use crate::dynamic::{Consumer, Drive, Driven, Producer, Slot};
pub use crate::group::log::{Act, Open, Waiting, ask_to_explain_waits, explain_waits};
pub use crate::group::{
    Collective, Communicator, Experts, Kind, Member, Mesh, Options as GroupOptions, PairRings, RmsNorm,
    Side as ExpertSide, Span, Step as ExpertStep, Task, tagged,
};
pub use crate::memory::{MappingGuard, Part, gpu_of};
pub use crate::message::{
    Cut, ElementType, Incoming, Kind as LeafKind, Leaf, MOST_DEPTH, Manifest, Node, Object, Outgoing, Placement,
};
/// What the library in front of NCCL needs.
pub mod nccl {
    pub use crate::nccl::api::*;
    pub use crate::nccl::{Call, Launch, Lineage, NEXT, Presence, Served, Tally, say_once};
}
pub use crate::os::chores::Chore;
pub use crate::os::fork::{PerProcess, generation as fork_generation};
pub use crate::os::spawn;
pub use crate::pool::loans::settle as settle_loans;
pub use crate::queue::{FdStore, GpuPayload, Item, PinnedView, QueueFile, QueueHandle, Room, View};
pub use crate::rendezvous::Name;
pub use crate::stream::{FailureHold, Holding, Notifier, Progress, Release, await_all_work, chain_streams, copy_part};
pub use crate::wait::interrupt::{interrupt_after, interruptible};
pub use crate::wait::{park_until, poll_until};

/// Whether the pool has room for that many bytes as it is.
pub fn has_room(pool: &crate::MemoryPool, bytes: usize) -> bool {
    pool.has_room(bytes)
}

/// Whether a wait for it would return at once.
pub fn has_loan_ended(loan: &crate::Loan) -> bool {
    loan.has_ended()
}

/// That of an array of this shape.
pub fn placement_of(shard: &crate::Shard, shape: &[usize]) -> crate::Result<Placement> {
    shard.placement(shape)
}

/// A routing's table's length, and where its counts and its ends start.
pub fn routing_layout(switch: &crate::Switch, size: usize) -> crate::Result<(usize, usize, usize)> {
    switch.layout(size).map(|layout| (layout.len, layout.counts().start, layout.ends().start))
}

/// Makes its descriptor readable until its owner is asked again.
pub fn raise_readiness(readiness: &crate::Readiness) {
    readiness.raise();
}
