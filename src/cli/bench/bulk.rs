//! One-way throughput. The first process receives, so its clock covers the last byte.

use super::{Bench, Figure, MIB, knob};
use crate::RingSpec;
use crate::cli::Outcome;
use crate::cli::pair::TIMEOUT;
use crate::cli::pattern::fill;
use crate::cli::toolbox::Toolbox;

impl Bench {
    pub(super) fn bandwidth(&mut self, tools: &Toolbox, bytes: usize) -> Outcome<Figure> {
        const REPEATS: usize = 10;
        let mut data = tools.alloc(bytes)?;
        let (mut tx, mut rx) = self.stream_ends(
            tools,
            RingSpec::new().gpu(0).slots(knob("K_SLOTS", 512)).slot_bytes(knob("K_BYTES", 65536)),
        )?;
        let (receives, address, mut seconds) = (self.pair.is_first(), tools.address(&data), 0.0);
        for (seed, repeats) in [(1, 1), (2, REPEATS)] {
            // SAFETY: the buffer has that length.
            unsafe { tools.fill(address, bytes, if receives { 0 } else { seed }) }?;
            let mut once =
                |_| if receives { rx.recv_into(&tools.stream, &mut data) } else { tx.send(&tools.stream, &data) };
            seconds = self.time(tools, || Ok((0..repeats).try_for_each(&mut once)?))?;
            tx.check().and(rx.check())?;
            // SAFETY: the buffer has that length.
            unsafe { tools.check(address, bytes, seed) }?;
            tools.verdict()?;
        }
        Ok(Figure::Gbps((REPEATS * bytes) as f64 / seconds / 1e9))
    }

    /// Every byte is written in the timed part. One thread cannot keep up with PCIe, so several share a slot.
    pub(super) fn host_to_gpu(&mut self, tools: &Toolbox, bytes: usize) -> Outcome<Figure> {
        const REPEATS: u64 = 4;
        let slot_bytes = knob("K_HOST", 64) * MIB;
        let receives = self.pair.is_first();
        let spec = if receives { RingSpec::new().slots(4).slot_bytes(slot_bytes) } else { RingSpec::new() };
        let (mut tx, rx) = self.pair.channel(spec)?.split();
        if !receives {
            let threads = std::thread::available_parallelism()?.get().saturating_sub(2).clamp(1, knob("K_THREADS", 12));
            let share = (slot_bytes / threads).next_multiple_of(4096);
            self.barrier()?;
            for (seed, at) in (0..REPEATS).flat_map(|seed| (0..bytes).step_by(slot_bytes).map(move |at| (seed, at))) {
                let mut slot = tx.reserve(slot_bytes, TIMEOUT)?;
                std::thread::scope(|scope| {
                    for (index, part) in slot.chunks_mut(share).enumerate() {
                        scope.spawn(move || fill(part, seed, at + index * share));
                    }
                });
                slot.publish()?;
            }
            tx.close(TIMEOUT)?;
            return Ok(Figure::Gbps(0.0));
        }
        let (mut data, mut rx) = (tools.alloc(bytes)?, rx.for_streams_with(&tools.gpu, self.options)?);
        let seconds = self.time(tools, || {
            let mut slots = (0..REPEATS).flat_map(|_| (0..bytes).step_by(slot_bytes));
            Ok(slots.try_for_each(|at| rx.recv_into(&tools.stream, &mut data.slice_mut(at..at + slot_bytes)))?)
        })?;
        rx.check()?;
        // SAFETY: the buffer has that length.
        unsafe { tools.check(tools.address(&data), bytes, REPEATS - 1) }?;
        tools.verdict()?;
        Ok(Figure::Gbps(REPEATS as f64 * bytes as f64 / seconds / 1e9))
    }
}
