//! A sum of `f32` between two ranks: out of place from a graph on a GPU, and in place without one.

use std::time::Instant;

use super::streams::median_us;
use super::{Bench, Figure, MIB};
use crate::cli::Outcome;
use crate::cli::pair::TIMEOUT;
use crate::cli::toolbox::Toolbox;
use crate::{DType, Op, RawBuffer};

/// Whole numbers, so that every sum is exact.
fn values(len: usize, seed: u64, scale: u32) -> Vec<f32> {
    (0..len as u32).map(|at| ((at.wrapping_mul(2_654_435_761) >> 20) + seed as u32) as f32 * scale as f32).collect()
}

fn verdict(is_right: bool, seconds: f64) -> Outcome<f64> {
    if is_right { Ok(seconds) } else { Err("the sum is wrong".into()) }
}

impl Bench {
    pub(super) fn all_reduce(&mut self, tools: Option<&Toolbox>, bytes: usize) -> Outcome<Figure> {
        let mut host = self.pair.group()?;
        let (len, scale) = (bytes / 4, host.rank() as u32 + 1);
        let takes_turns = tools.is_some_and(|tools| !tools.gpu.is_under_mps());
        let rounds =
            (64 * MIB / bytes).clamp(if tools.is_some() { 20 } else { 1 }, if takes_turns { 50 } else { 1000 });
        let Some(tools) = tools else {
            return median_us(rounds, |seed| {
                let mut buffers = vec![values(len, seed, scale); rounds];
                host.barrier(TIMEOUT)?;
                let started = Instant::now();
                buffers.iter_mut().try_for_each(|buffer| host.all_reduce(buffer, Op::Sum, TIMEOUT))?;
                let (seconds, sum) = (started.elapsed().as_secs_f64(), values(len, seed, 3));
                verdict(buffers.iter().all(|buffer| *buffer == sum), seconds)
            })
            .map(Figure::CollectiveUs);
        };
        let (input, mut output) =
            (tools.stream.clone_htod(&values(len, 0, scale))?, tools.stream.alloc_zeros::<f32>(len)?);
        let mut group = host.for_streams(&tools.gpu, TIMEOUT)?;
        // SAFETY: the toolbox and the buffers outlive the group, and the graph runs on that stream.
        let (stream, [from, mut to]) = unsafe {
            let raw = |buffer| RawBuffer::new(tools.address(buffer), bytes).with_dtype(DType::F32);
            (tools.raw_stream(), [&input, &output].map(raw))
        };
        let graph = tools
            .capture(|| Ok((0..rounds).try_for_each(|_| group.all_reduce_into(&stream, &mut to, &from, Op::Sum))?))?;
        let us = median_us(rounds, |_| {
            tools.stream.memset_zeros(&mut output)?;
            let seconds = self.time(tools, || Ok(graph.launch()?))?;
            Ok(group.check().map(|()| seconds)?)
        })?;
        verdict(tools.stream.clone_dtoh(&output)? == values(len, 0, 3), us).map(Figure::CollectiveUs)
    }
}
