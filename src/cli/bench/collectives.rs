//! Times one rank's side of a collective, on a GPU's stream or in host memory, and checks its result.

use std::time::Instant;

use super::streams::median_us;
use super::workload::{MOST_CALLS, ROOT, Workload};
use super::{Case, Figure, MIB, Row};
use crate::cli::Outcome;
use crate::cli::pair::TIMEOUT;
use crate::cli::toolbox::Toolbox;
use crate::{DType, Group, Op, RawBuffer, RawStream, Result, StreamGroup, Wait};

pub(super) struct Collectives<'a> {
    gpu: Option<(StreamGroup, &'a Toolbox)>,
    /// With a GPU, it only lines the ranks up and collects their times.
    host: Group,
    /// Launches call by call, and not from a graph.
    is_eager: bool,
}

impl<'a> Collectives<'a> {
    pub fn new(mut host: Group, tools: Option<&'a Toolbox>, is_eager: bool) -> Outcome<Self> {
        let gpu = tools.map(|tools| host.for_streams(&tools.gpu, TIMEOUT).map(|group| (group, tools))).transpose()?;
        Ok(Self { gpu, host, is_eager })
    }

    /// The time is the mean of the ranks', since a root can finish well before the others.
    pub fn measure(&mut self, case: Case, bytes: usize) -> Outcome<Row> {
        let work = Workload::new(case, self.host.rank(), self.host.size(), bytes);
        let mut us = [match &mut self.gpu {
            Some((group, tools)) => time_on_gpu(&mut self.host, group, tools, &work, self.is_eager),
            None => time_on_host(&mut self.host, &work),
        }?];
        self.host.all_reduce(&mut us, Op::Average, TIMEOUT)?;
        let figure = Figure::Collective { us: us[0], ranks: work.ranks, bus_factor: work.bus_factor() };
        Ok(Row { case, bytes: work.bytes(), figure })
    }
}

/// About 64 MiB to a pass.
fn calls_for(work: &Workload, fewest: usize, most: usize) -> usize {
    (64 * MIB / work.bytes().max(1)).clamp(fewest, most)
}

/// Every call of a pass has an output of its own.
fn time_on_host(group: &mut Group, work: &Workload) -> Outcome<f64> {
    let (calls, input, counts) = (calls_for(work, 1, MOST_CALLS), work.input(), vec![work.part(); work.ranks]);
    let is_in_place = matches!(work.case, Case::AllReduce | Case::Broadcast | Case::Reduce);
    let mut outputs = vec![vec![0.0; work.output_len()]; calls];
    median_us(calls, |_| {
        for output in &mut outputs {
            if is_in_place { output.copy_from_slice(&input) } else { output.fill(0.0) }
        }
        group.barrier(TIMEOUT)?;
        let started = Instant::now();
        outputs.iter_mut().try_for_each(|output| call_on_host(group, work.case, output, &input, &counts))?;
        let seconds = started.elapsed().as_secs_f64();
        outputs.iter().try_for_each(|output| work.check(output, 1)).map(|()| seconds)
    })
}

fn call_on_host(group: &mut Group, case: Case, to: &mut [f32], from: &[f32], counts: &[usize]) -> Result<()> {
    match case {
        Case::AllReduce => group.all_reduce(to, Op::Sum, TIMEOUT),
        Case::AllGather => group.all_gather(to, from, TIMEOUT),
        Case::ReduceScatter => group.reduce_scatter(to, from, Op::Sum, TIMEOUT),
        Case::AllToAll => group.all_to_all(to, counts, from, counts, TIMEOUT),
        Case::Broadcast => group.broadcast(to, ROOT, TIMEOUT),
        Case::Reduce => group.reduce(to, ROOT, Op::Sum, TIMEOUT),
        Case::Gather => group.gather(to, from, ROOT, TIMEOUT),
        Case::Scatter => group.scatter(to, from, ROOT, TIMEOUT),
        Case::Barrier => group.barrier(TIMEOUT),
        _ => unreachable!("`{}` is not a collective", case.name()),
    }
}

/// Every call uses the same two buffers. The output is reset before each pass, and checked after the last.
fn time_on_gpu(
    host: &mut Group,
    group: &mut StreamGroup,
    tools: &Toolbox,
    work: &Workload,
    is_eager: bool,
) -> Outcome<f64> {
    // All ranks have the same wait mode, so they make the same number of calls.
    let calls = calls_for(work, 20, if group.wait_mode().0 == Wait::Park { 50 } else { MOST_CALLS });
    let (mut values, counts) = (work.input(), vec![work.part(); work.ranks]);
    let (input_len, output_len) = (values.len(), work.output_len());
    // A barrier has no data, and the driver allocates nothing that is empty.
    values.resize(input_len.max(1), 0.0);
    let (input, mut output) = (tools.stream.clone_htod(&values)?, tools.stream.alloc_zeros::<f32>(output_len.max(1))?);
    drop(values);
    // SAFETY: the toolbox outlives the group, the graph runs on its stream, and the buffers are freed behind it.
    let (stream, from, mut to) = unsafe {
        let raw = |buffer, len: usize| RawBuffer::new(tools.address(buffer), len * 4).with_dtype(DType::F32);
        (tools.raw_stream(), raw(&input, input_len), raw(&output, output_len))
    };
    let mut enqueue = |group: &mut StreamGroup| -> Outcome {
        Ok((0..calls).try_for_each(|_| call_on_gpu(group, &stream, work.case, &mut to, &from, &counts))?)
    };
    let graph = (!is_eager).then(|| tools.capture(|| enqueue(group))).transpose()?;
    let us = median_us(calls, |_| {
        match work.case {
            Case::Broadcast | Case::Reduce => tools.stream.memcpy_dtod(&input, &mut output),
            _ => tools.stream.memset_zeros(&mut output),
        }?;
        tools.stream.synchronize()?;
        host.barrier(TIMEOUT)?;
        let started = Instant::now();
        match &graph {
            Some(graph) => graph.launch()?,
            None => enqueue(group)?,
        }
        tools.stream.synchronize()?;
        let seconds = started.elapsed().as_secs_f64();
        Ok(group.check().map(|()| seconds)?)
    })?;
    work.check(&tools.stream.clone_dtoh(&output)?, calls).map(|()| us)
}

fn call_on_gpu(
    group: &mut StreamGroup,
    stream: &RawStream,
    case: Case,
    to: &mut RawBuffer,
    from: &RawBuffer,
    counts: &[usize],
) -> Result<()> {
    match case {
        Case::AllReduce => group.all_reduce_into(stream, to, from, Op::Sum),
        Case::AllGather => group.all_gather(stream, to, from),
        Case::ReduceScatter => group.reduce_scatter(stream, to, from, Op::Sum),
        Case::AllToAll => group.all_to_all(stream, to, counts, from, counts),
        Case::Broadcast => group.broadcast(stream, to, ROOT),
        Case::Reduce => group.reduce(stream, to, ROOT, Op::Sum),
        Case::Gather => group.gather(stream, to, from, ROOT),
        Case::Scatter => group.scatter(stream, to, from, ROOT),
        Case::Barrier => group.barrier(stream),
        _ => unreachable!("`{}` is not a collective", case.name()),
    }
}
