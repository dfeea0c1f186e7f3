//! Messages between processes through a ring in GPU or host memory.
//!
//! One process creates a ring under a name and another opens it. Each end is then driven by a CPU
//! thread ([`Producer`], [`Consumer`]), by CUDA streams ([`StreamProducer`], [`StreamConsumer`]) or by
//! your own kernels ([`KernelProducer`], [`KernelConsumer`]), in any pairing. A [`Group`] adds collectives.
//!
//! ```
//! use std::time::Duration;
//! use warpring::{Consumer, Producer, RingSpec};
//!
//! let timeout = Duration::from_secs(5);
//! let mut tx = Producer::create("greetings", RingSpec::new())?;
//! tx.send(b"hello", timeout)?;
//!
//! // Usually in another process.
//! let mut rx = Consumer::open("greetings", timeout)?;
//! assert_eq!(&*rx.recv(timeout)?, b"hello");
//! # Ok::<(), warpring::Error>(())
//! ```
//!
//! # Guarantees
//!
//! - A published message arrives once, whole and in order at every attached consumer, or that
//!   consumer gets an error.
//! - Every wait has a deadline, on the GPU too. When a peer goes, what it published drains first;
//!   then comes [`Error::Closed`] or [`Error::PeerDied`].
//! - No memory outlives the processes, and a name left by a killed one never blocks a restart.
//! - Peers are trusted to follow the protocol, but nothing they write makes an access leave the ring.
//! - A forked child can neither use an end nor disturb it.
//!
//! # Features
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `cudarc-019` | yes | Stream calls on the streams and buffers of cudarc 0.19 |
//! | `cli` | yes | The `warpring` command |

// Parts of each layer serve only the Python package, the C library and the command.
#![cfg_attr(not(feature = "bindings"), allow(dead_code, unused_imports))]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64", target_endian = "little")))]
compile_error!("warpring needs 64-bit little-endian Linux");

mod assembly;
mod cuda;
mod dtype;
#[cfg(feature = "bindings")]
#[allow(missing_docs, reason = "only the bindings export it")]
mod dynamic;
mod ends;
mod error;
mod fp8;
mod group;
mod header;
mod layout;
mod limits;
mod memory;
mod message;
#[cfg(feature = "bindings")]
#[allow(missing_docs, reason = "only the bindings export it")]
mod nccl;
mod os;
mod pool;
mod protocol;
mod queue;
mod readiness;
mod rendezvous;
mod spec;
mod stream;
mod wait;

#[cfg(feature = "bindings")]
#[doc(hidden)]
pub mod bindings;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals;

pub use assembly::Assembly;
pub use cuda::Gpu;
pub use dtype::DType;
pub use ends::{Channel, Event, Listener};
pub use ends::{Consumer, Lease, Loan, Message, Producer, Reservation};
pub use ends::{KernelConsumer, KernelProducer};
pub use ends::{StreamConsumer, StreamLease, StreamOptions, StreamProducer, StreamReservation, Wait};
pub use error::{Error, Result};
pub use group::{Group, GroupHandle, Number, Op, Picks, Routing, StreamGroup, StreamPicks, Switch};
pub use header::Header;
pub use layout::RingConfig;
pub use message::{Shard, Value};
pub use pool::{MemoryPool, PoolBuffer};
pub use queue::Queue;
pub use readiness::Readiness;
pub use spec::{Handles, RingInfo, RingSpec};
#[cfg(feature = "cudarc-019")]
pub use stream::Element;
pub use stream::{AsStream, RawBuffer, RawStream, Source, Target};

/// The text of `warpring.cuh` as one file that includes nothing else, for NVRTC and build scripts.
pub const CUDA_HEADER: &str = concat!(
    include_str!("../cuda/warpring/atomics.cuh"),
    include_str!("../cuda/warpring/layout.cuh"),
    include_str!("../cuda/warpring/cooperative.cuh"),
    include_str!("../cuda/warpring/wait.cuh"),
    include_str!("../cuda/warpring/packet.cuh"),
    include_str!("../cuda/warpring/slot.cuh"),
    include_str!("../cuda/warpring/message.cuh"),
);

#[cfg(doctest)]
#[doc = concat!(include_str!("../README.md"), include_str!("../docs/first-programs.md"), include_str!("../docs/rings.md"), include_str!("../docs/streams.md"), include_str!("../docs/groups.md"), include_str!("../docs/experts.md"), include_str!("../docs/pools.md"), include_str!("../docs/shards.md"), include_str!("../docs/queue.md"), include_str!("../docs/surviving.md"))]
struct Manual;
