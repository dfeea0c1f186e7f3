//! Times one rank's side of a collective, on a GPU's stream or in host memory, and checks its result.

use std::time::{Duration, Instant};

use cudarc::driver::CudaSlice;

use super::calls::{StreamCalls, call_on_host};
use super::streams::median_us;
use super::workload::{MOST_CALLS, Workload};
use super::{Case, Figure, KIB, MIB, Row};
use crate::cli::Outcome;
use crate::cli::pair::TIMEOUT;
use crate::cli::toolbox::Toolbox;
use crate::{Group, MemoryPool, Op, PoolBuffer};

/// The single calls that begin a brief measurement. The first may be cold, and any other may be unlucky.
const PROBES: usize = 3;
/// How long a pass of a brief measurement may be. A call that takes longer is timed by its probes alone.
const BRIEF_PASS_US: f64 = 10_000.0;

pub(in crate::cli) struct Collectives<'a> {
    gpu: Option<(Box<dyn StreamCalls>, &'a Toolbox)>,
    /// With a GPU, it only lines the ranks up and collects their times.
    host: Group,
    /// Launches call by call, and not from a graph.
    is_eager: bool,
    /// For the input and the output.
    pooled: Option<[PoolBuffer; 2]>,
    /// What the group spent on it as it joined.
    pub tuning: Option<Duration>,
    seed: usize,
}

#[derive(Clone, Copy, Default)]
pub(in crate::cli) struct Settings<'a> {
    pub is_eager: bool,
    /// The longest buffer, if they are to lie in a pool.
    pub pooled_up_to: Option<usize>,
    pub way: Option<&'a str>,
}

/// Values on the GPU, which cudarc must not free if they lie in a pool.
struct Values(Option<CudaSlice<f32>>, bool);

impl Values {
    fn new(tools: &Toolbox, len: usize, pooled: Option<&PoolBuffer>) -> Outcome<Self> {
        // SAFETY: the buffer is long enough, and outlives them. They are written before they are read.
        let in_pool = pooled.map(|buffer| unsafe { tools.stream.upgrade_device_ptr(buffer.address(), len) });
        Ok(Self(Some(in_pool.map_or_else(|| tools.stream.alloc_zeros(len), Ok)?), pooled.is_some()))
    }

    fn slice(&mut self) -> &mut CudaSlice<f32> {
        self.0.as_mut().expect("only `drop` takes it")
    }
}

impl Drop for Values {
    fn drop(&mut self) {
        self.0.take_if(|_| self.1).map(CudaSlice::leak);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Timing {
    /// One call, with no graph and no warm-up.
    Probe,
    /// The median of several passes, each of this many calls.
    Passes(usize),
}

impl Timing {
    fn calls(self) -> usize {
        if let Self::Passes(calls) = self { calls } else { 1 }
    }

    /// `pass` gives its seconds.
    fn us_a_call(self, mut pass: impl FnMut() -> Outcome<f64>) -> Outcome<f64> {
        match self {
            Self::Probe => Ok(pass()? * 1e6),
            Self::Passes(calls) => median_us(calls, |_| pass()),
        }
    }
}

impl<'a> Collectives<'a> {
    pub fn new(mut host: Group, tools: Option<&'a Toolbox>, settings: Settings) -> Outcome<Self> {
        let Settings { is_eager, pooled_up_to, way } = settings;
        let Some(tools) = tools else {
            if pooled_up_to.is_some() || way.is_some() {
                return Err("--pooled and --way need a GPU".into());
            }
            return Ok(Self { gpu: None, host, is_eager, pooled: None, tuning: None, seed: 0 });
        };
        let (mut group, pool) = (host.for_streams(&tools.gpu, TIMEOUT)?, MemoryPool::on_gpu(&tools.gpu));
        if let Some(way) = way.filter(|way| !group.0.force_ways(way)) {
            return Err(format!("no call of this group can go the way `{way}`").into());
        }
        // A size is rounded up to a part for each rank.
        let buffer = |bytes: usize| pool.alloc(bytes + 4 * KIB);
        let pooled = pooled_up_to.map(|bytes| Outcome::Ok([buffer(bytes)?, buffer(bytes)?])).transpose()?;
        pooled.as_ref().map(|_| group.register(&pool, TIMEOUT)).transpose()?;
        let tuning = group.0.tuning().map(|&(_, took)| took);
        Ok(Self { is_eager, pooled, tuning, ..Self::through(group, host, tools) })
    }

    /// `library` has the same ranks as `host`, and this one is on the toolbox's GPU.
    pub fn through(library: impl StreamCalls + 'static, host: Group, tools: &'a Toolbox) -> Self {
        Self { gpu: Some((Box::new(library), tools)), host, is_eager: false, pooled: None, tuning: None, seed: 0 }
    }

    pub(super) fn measure(&mut self, case: Case, bytes: usize) -> Outcome<Row> {
        let work = Workload::new(case, self.host.rank(), self.host.size(), bytes);
        let us = self.time(work, Timing::Passes(self.calls_for(&work)))?;
        let figure =
            Figure::Collective { us: self.agree(us, Op::Average)?, ranks: work.ranks, bus_factor: work.bus_factor() };
        Ok(Row { case, bytes: work.bytes(), figure })
    }

    /// As `measure`, in microseconds, but the slower a call is the fewer are made.
    pub fn measure_briefly(&mut self, case: Case, bytes: usize) -> Outcome<f64> {
        let work = Workload::new(case, self.host.rank(), self.host.size(), bytes);
        let mut us = f64::INFINITY;
        for _ in 0..PROBES {
            us = us.min(self.time(work, Timing::Probe)?);
        }
        let calls = self.calls_for(&work).min((BRIEF_PASS_US / self.agree(us, Op::Max)?) as usize);
        if calls > 0 {
            us = self.time(work, Timing::Passes(calls))?;
        }
        self.agree(us, Op::Average)
    }

    /// A time that is reported is the mean of the ranks', since a root can finish well before the others.
    fn agree(&mut self, us: f64, op: Op) -> Outcome<f64> {
        let mut us = [us];
        self.host.all_reduce(&mut us, op, TIMEOUT)?;
        Ok(us[0])
    }

    /// About 64 MiB to a pass, and the same on every rank.
    fn calls_for(&self, work: &Workload) -> usize {
        let (fewest, most) = match &self.gpu {
            Some((library, _)) if library.parks() => (20, 50),
            Some(_) => (20, MOST_CALLS),
            None => (1, MOST_CALLS),
        };
        (64 * MIB / work.bytes().max(1)).clamp(fewest, most)
    }

    fn time(&mut self, work: Workload, timing: Timing) -> Outcome<f64> {
        self.seed += 1;
        let work = work.with_seed(self.seed);
        match &mut self.gpu {
            Some((library, tools)) => {
                let is_replayed = !self.is_eager && timing != Timing::Probe;
                time_on_gpu(&mut self.host, &mut **library, tools, self.pooled.as_ref(), &work, timing, is_replayed)
            }
            None => time_on_host(&mut self.host, &work, timing),
        }
    }
}

/// Every call of a pass has an output of its own.
fn time_on_host(group: &mut Group, work: &Workload, timing: Timing) -> Outcome<f64> {
    let input = work.input();
    let is_in_place = matches!(work.case, Case::AllReduce | Case::Broadcast | Case::Reduce);
    let mut outputs = vec![vec![0.0; work.output_len()]; timing.calls()];
    timing.us_a_call(|| {
        for output in &mut outputs {
            if is_in_place { output.copy_from_slice(&input) } else { output.fill(0.0) }
        }
        group.barrier(TIMEOUT)?;
        let started = Instant::now();
        outputs.iter_mut().try_for_each(|output| call_on_host(group, work, output, &input))?;
        let seconds = started.elapsed().as_secs_f64();
        outputs.iter().try_for_each(|output| work.check(output, 1)).map(|()| seconds)
    })
}

/// Every call uses the same two buffers. The output is reset before each pass, and checked after the last.
fn time_on_gpu(
    host: &mut Group,
    library: &mut dyn StreamCalls,
    tools: &Toolbox,
    pooled: Option<&[PoolBuffer; 2]>,
    work: &Workload,
    timing: Timing,
    is_replayed: bool,
) -> Outcome<f64> {
    let mut values = work.input();
    // A barrier has no data, and the driver allocates nothing that is empty.
    values.resize(values.len().max(1), 0.0);
    let place = |side: usize, len| Values::new(tools, len, pooled.map(|buffers| &buffers[side]));
    let (mut input, mut output) = (place(0, values.len())?, place(1, work.output_len().max(1))?);
    let (input, output) = (input.slice(), output.slice());
    tools.stream.memcpy_htod(&values, input)?;
    drop(values);
    // SAFETY: the toolbox outlives the library, and the graph runs on its stream.
    let stream = unsafe { tools.raw_stream() };
    let (to, from) = (tools.address(output), tools.address(input));
    let enqueue = |library: &mut dyn StreamCalls| {
        // SAFETY: the buffers were made for this workload, and are freed behind the stream.
        (0..timing.calls()).try_for_each(|_| unsafe { library.enqueue(&stream, work, to, from) })
    };
    let graph = is_replayed.then(|| tools.capture(|| enqueue(library))).transpose()?;
    let us = timing.us_a_call(|| {
        match work.case {
            Case::Broadcast | Case::Reduce => tools.stream.memcpy_dtod(input, output),
            _ => tools.stream.memset_zeros(output),
        }?;
        tools.stream.synchronize()?;
        host.barrier(TIMEOUT)?;
        let started = Instant::now();
        match &graph {
            Some(graph) => graph.launch()?,
            None => enqueue(library)?,
        }
        tools.stream.synchronize()?;
        let seconds = started.elapsed().as_secs_f64();
        library.first_failure().map(|()| seconds)
    })?;
    work.check(&tools.stream.clone_dtoh(output)?, timing.calls()).map(|()| us)
}
