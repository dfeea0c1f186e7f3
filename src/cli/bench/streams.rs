//! Round trips between two streams. Each figure is the median of a few passes, each with new data.

use super::{Bench, Figure, MIB};
use crate::cli::Outcome;
use crate::cli::toolbox::Toolbox;
use crate::{RingSpec, StreamConsumer, StreamProducer};

const PASSES: u64 = 5;

fn rounds_for(tools: &Toolbox, bytes: usize) -> usize {
    if !tools.gpu.is_under_mps() || bytes > MIB { 50 } else { 1000 }
}

/// The first pass only warms up.
pub(super) fn median_us(rounds: usize, pass: impl FnMut(u64) -> Outcome<f64>) -> Outcome<f64> {
    let mut seconds = (0..=PASSES).map(pass).collect::<Outcome<Vec<_>>>()?.split_off(1);
    seconds.sort_by(f64::total_cmp);
    Ok(seconds[seconds.len() / 2] * 1e6 / rounds as f64)
}

impl Bench {
    pub(super) fn stream_round_trip(&mut self, tools: &Toolbox, bytes: usize, replay: bool) -> Outcome<Figure> {
        let (sent, echo) = (tools.alloc(bytes)?, tools.alloc(bytes)?);
        let (mut tx, mut rx) = self.stream_ends(tools, RingSpec::new().gpu(0))?;
        // SAFETY: the toolbox and the buffers outlive the ends, and the graph runs on that stream.
        let (stream, out, mut back) = unsafe { (tools.raw_stream(), tools.raw(&sent, bytes), tools.raw(&echo, bytes)) };
        let (rounds, is_first) = (rounds_for(tools, bytes), self.pair.is_first());
        let mut enqueue = |tx: &mut StreamProducer, rx: &mut StreamConsumer| -> Outcome {
            for _ in 0..rounds {
                if is_first {
                    tx.send(&stream, &out)?;
                }
                rx.recv_into(&stream, &mut back)?;
                if !is_first {
                    tx.send(&stream, &back)?;
                }
            }
            Ok(())
        };
        let graph = replay.then(|| tools.capture(|| enqueue(&mut tx, &mut rx))).transpose()?;
        median_us(rounds, |seed| {
            // SAFETY: the buffer has that length.
            unsafe { tools.fill(tools.address(&sent), bytes, seed) }?;
            let seconds = self.time(tools, || match &graph {
                Some(graph) => Ok(graph.launch()?),
                None => enqueue(&mut tx, &mut rx),
            })?;
            tx.check().and(rx.check())?;
            // SAFETY: the buffer has that length.
            unsafe { tools.check(tools.address(&echo), bytes, seed) }?;
            tools.verdict().map(|()| seconds)
        })
        .map(Figure::RoundTripUs)
    }

    /// Only the hand-over is timed. One more round after each pass writes and checks the slots.
    pub(super) fn in_place_round_trip(&mut self, tools: &Toolbox, bytes: usize) -> Outcome<Figure> {
        let (mut tx, mut rx) = self.stream_ends(tools, RingSpec::new().gpu(0).slots(2).slot_bytes(bytes))?;
        let (rounds, is_first) = (rounds_for(tools, 0), self.pair.is_first());
        let mut round = |seed: Option<u64>| -> Outcome {
            for sends in [is_first, !is_first] {
                if sends {
                    let slot = tx.reserve(&tools.stream, bytes)?;
                    // SAFETY: the slot has that length, and is ours until it is published.
                    seed.map(|seed| unsafe { tools.fill(slot.address(), bytes, seed) }).transpose()?;
                    slot.publish()?;
                } else {
                    let slot = rx.borrow(&tools.stream, bytes)?;
                    // SAFETY: the slot has that length, and is ours until it is released.
                    seed.map(|seed| unsafe { tools.check(slot.address(), bytes, seed) }).transpose()?;
                    slot.release()?;
                }
            }
            Ok(())
        };
        let us = median_us(rounds, |seed| {
            let seconds = self.time(tools, || (0..rounds).try_for_each(|_| round(None)))?;
            round(Some(seed))?;
            tools.verdict().map(|()| seconds)
        })?;
        tx.check().and(rx.check())?;
        Ok(Figure::RoundTripUs(us))
    }
}
