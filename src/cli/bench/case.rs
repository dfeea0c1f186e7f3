//! What can be measured, and at which sizes.

use clap::ValueEnum;

use super::{KIB, MIB};

/// The collectives come last, from `AllReduce` on.
#[derive(Clone, Copy, PartialEq, PartialOrd, ValueEnum)]
pub(in crate::cli) enum Case {
    /// CPU to CPU through a host ring
    Host,
    /// A CPU thread to a resident kernel through a host ring
    CpuKernel,
    /// Resident kernel to resident kernel
    Kernel,
    /// Stream to stream, launched call by call
    Stream,
    /// Stream to stream, replayed from a graph
    StreamGraph,
    /// Slots handed over with no copy
    InPlace,
    /// One-way streaming between two streams
    Bandwidth,
    /// CPU threads fill a host ring in place, and a stream receives
    HostToGpu,
    /// Every rank gets the sum. Collectives are on f32, replayed from a graph; in host memory if there is no GPU
    AllReduce,
    /// Every rank gets every rank's part
    AllGather,
    /// Every rank gets its part of the sum
    ReduceScatter,
    /// Every rank sends a part to every rank
    AllToAll,
    /// Every rank gets rank 0's values
    Broadcast,
    /// Rank 0 gets the sum
    Reduce,
    /// Rank 0 gets every rank's part
    Gather,
    /// Every rank gets its part of rank 0's values
    Scatter,
    /// Every rank waits for the others
    Barrier,
    // Only `verify` runs the rest.
    /// The sum is added to a residual, whose rows are then normalised
    #[value(skip)]
    AllReduceRmsNorm,
    /// Every rank sends to the next, and receives from the one before
    #[value(skip)]
    SendRecv,
}

impl Case {
    pub fn name(self) -> String {
        match self {
            Self::AllReduceRmsNorm => "all-reduce-rms-norm".into(),
            Self::SendRecv => "send-recv".into(),
            _ => self.to_possible_value().expect("no other case is skipped").get_name().into(),
        }
    }

    pub fn is_collective(self) -> bool {
        self >= Self::AllReduce
    }

    pub fn collectives() -> impl Iterator<Item = Self> {
        Self::value_variants().iter().copied().filter(|case| case.is_collective())
    }

    /// The collectives that `bench` offers, and the rest of a group's calls.
    pub fn group_calls() -> impl Iterator<Item = Self> {
        Self::collectives().chain([Self::AllReduceRmsNorm, Self::SendRecv])
    }

    pub fn sizes(self) -> &'static [usize] {
        match self {
            Self::Host => &[8, 4 * KIB, 64 * KIB, MIB],
            Self::CpuKernel | Self::Kernel => &[8, 4 * KIB, 64 * KIB],
            Self::Stream | Self::StreamGraph => &[8, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB],
            Self::InPlace => &[4 * KIB, 64 * MIB],
            Self::Bandwidth | Self::HostToGpu => &[1024 * MIB],
            Self::Barrier => &[0],
            _ => &[4 * KIB, 64 * KIB, MIB, 16 * MIB, 256 * MIB],
        }
    }
}
