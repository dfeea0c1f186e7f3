//! One-way throughput. The first process receives, so its clock covers the last byte.

use rayon::prelude::*;

use super::{Bench, Figure, MIB};
use crate::cli::Outcome;
use crate::cli::pair::TIMEOUT;
use crate::cli::pattern::fill;
use crate::cli::toolbox::Toolbox;
use crate::{Producer, RingSpec};

impl Bench {
    pub(super) fn bandwidth(&mut self, tools: &Toolbox, bytes: usize) -> Outcome<Figure> {
        const REPEATS: usize = 10;
        let mut data = tools.alloc(bytes)?;
        let (mut tx, mut rx) = self.stream_ends(tools, RingSpec::new().gpu(0))?;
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
        let slot_bytes = 16 * MIB;
        let receives = self.pair.is_first();
        let spec = if receives { RingSpec::new().slots(8).slot_bytes(slot_bytes) } else { RingSpec::new() };
        let (mut tx, rx) = self.pair.channel(spec)?.split();
        if !receives {
            self.barrier()?;
            fill_slots(
                &mut tx,
                (0..REPEATS).flat_map(|seed| (0..bytes).step_by(slot_bytes).map(move |at| (seed, at))),
            )?;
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

/// Fills and publishes a slot for each seed and offset.
fn fill_slots(tx: &mut Producer, slots: impl Iterator<Item = (u64, usize)> + Send) -> Outcome {
    const SHARE: usize = 128 << 10;
    // Two cores are left free, since the receiver spins while it waits for its stream.
    let threads = std::thread::available_parallelism()?.get().saturating_sub(2).max(1);
    rayon::ThreadPoolBuilder::new().num_threads(threads).build()?.install(|| {
        for (seed, at) in slots {
            let mut slot = tx.reserve(tx.info().slot_bytes(), TIMEOUT)?;
            slot.par_chunks_mut(SHARE).enumerate().for_each(|(index, part)| fill(part, seed, at + index * SHARE));
            slot.publish()?;
        }
        Ok(())
    })
}
