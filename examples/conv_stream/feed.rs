//! The consumer's hold on the producer process. Orders go one way on a channel, and frames come back.

use std::ops::Range;
use std::process::Child;

use bytemuck::{Pod, Zeroable};
use warpring::{Channel, Consumer, Producer, RingSpec};

use crate::common::{self, Outcome, TIMEOUT};
use crate::shape::{Batch, Shape};

pub const SLOTS: usize = 8;

/// Asks for the messages numbered from `first` up to `end`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Order {
    pub first: u64,
    pub end: u64,
    /// The message to leave unwritten, or `end` for none.
    pub stale: u64,
    side: usize,
    channels: usize,
    frames: usize,
}

impl Order {
    pub fn batch(&self) -> Batch {
        Batch { shape: Shape::new(self.side, self.channels), frames: self.frames }
    }
}

pub struct Feed {
    process: Child,
    orders: Producer,
    next_message: u64,
    ends_stale: bool,
}

impl Feed {
    /// Starts the producer, with a ring that fits any of `batches` in a slot.
    pub fn start(batches: &[Batch], gpu: Option<usize>, ends_stale: bool) -> Outcome<(Self, Consumer)> {
        let name = format!("conv-stream-{}", std::process::id());
        let slot_bytes = batches.iter().map(|batch| batch.bytes()).max().ok_or("there is no shape to run")?;
        let spec = RingSpec::new().slots(SLOTS).slot_bytes(slot_bytes);
        let memory = gpu.is_none().then_some("--cpu");
        let process = common::this_program()?.args(["--produce", &name]).args(memory).spawn()?;
        let (orders, frames) = Channel::create(&name, gpu.map_or(spec, |gpu| spec.gpu(gpu)), TIMEOUT)?.split();
        Ok((Self { process, orders, next_message: 0, ends_stale }, frames))
    }

    /// Has `count` new messages sent, and gives their numbers.
    pub fn order(&mut self, batch: Batch, count: usize) -> Outcome<Range<u64>> {
        let (first, end) = (self.next_message, self.next_message + count as u64);
        let Batch { shape: Shape { side, channels }, frames } = batch;
        let order = Order { first, end, stale: end - u64::from(self.ends_stale), side, channels, frames };
        self.orders.send(bytemuck::bytes_of(&order), TIMEOUT)?;
        self.next_message = end;
        Ok(first..end)
    }

    pub fn finish(self) -> Outcome {
        self.orders.close(TIMEOUT)?;
        common::wait_for(self.process, "producer")
    }
}
