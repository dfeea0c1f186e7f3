//! `bench`: every path over a sweep of sizes, between two processes on GPU 0, or every collective among more.

mod bulk;
mod calls;
mod case;
mod chart;
mod collectives;
mod report;
mod streams;
mod workload;

use std::path::PathBuf;

pub(super) use calls::StreamCalls;
pub(super) use case::Case;
use clap::ValueEnum;
use clap::error::ErrorKind;
pub(super) use collectives::{Collectives, Settings};
use indicatif::{ProgressBar, ProgressStyle};
pub(super) use report::thousandths;
use report::{Figure, Row};
pub(super) use workload::{ROOT, Workload};

use super::pair::Pair;
use super::round_trip::Rounds;
use super::toolbox::Toolbox;
use super::values::{self, gpu_count, show_size};
use super::{Format, Outcome, mps, note, ranks, role};
use crate::{Channel, RingSpec, StreamConsumer, StreamOptions, StreamProducer, limits};

pub(super) const KIB: usize = 1 << 10;
pub(super) const MIB: usize = 1 << 20;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A case to run; may be repeated [default: `host` to `all-reduce`, or with --ranks every collective]
    #[arg(long = "case", value_name = "NAME", value_enum)]
    cases: Vec<Case>,
    /// Run collectives among this many processes, from 2 to 8, spread over the GPUs
    #[arg(long, value_name = "N", conflicts_with_all = ["blocks", "svg"])]
    #[arg(value_parser = clap::value_parser!(u64).range(2..=limits::RANKS.most))]
    ranks: Option<u64>,
    /// With --ranks, a size for a call's larger buffer, up to 1 GiB; may be repeated [default: 4 KiB to 256 MiB]
    #[arg(long = "size", value_name = "BYTES", requires = "ranks", value_parser = collective_size)]
    sizes: Vec<usize>,
    /// With --ranks, launch call by call instead of replaying a graph
    #[arg(long, requires = "ranks")]
    eager: bool,
    /// With --ranks, put the buffers in registered pools
    #[arg(long, requires = "ranks")]
    pooled: bool,
    /// With --ranks, send each call the first of these ways that it can go, in place of the fastest; `verify` names them
    #[arg(long, value_name = "NAME,...", requires = "ranks")]
    way: Option<String>,
    /// Run all the processes under a private MPS daemon
    #[arg(long)]
    mps: bool,
    /// The most thread blocks for each stream call [default: half the GPU's SMs, or all when parked]
    #[arg(long, value_name = "N")]
    blocks: Option<u32>,
    /// Also draw the round trips as a chart
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

fn collective_size(text: &str) -> Result<usize, String> {
    let bytes = values::size(text)?;
    if (1..=1024 * MIB).contains(&bytes) { Ok(bytes) } else { Err(format!("`{text}` is not from 1 byte to 1 GiB")) }
}

/// One process's side of the run. Only the first one's figures are reported.
struct Bench {
    pair: Pair,
    /// For barriers.
    control: Channel,
    options: StreamOptions,
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    if let (Some(_), Some(case)) = (arguments.ranks, arguments.cases.iter().find(|case| !case.is_collective())) {
        let collectives = Case::collectives().map(Case::name).collect::<Vec<_>>().join(", ");
        let message = format!("--ranks is for collectives ({collectives}), and `{}` is not one\n", case.name());
        clap::Error::raw(ErrorKind::ArgumentConflict, message).exit();
    }
    if let Some(outcome) = mps::rerun_if(arguments.mps) {
        return outcome;
    }
    let (cases, gpus) = choose_cases(arguments)?;
    let measured = match arguments.ranks {
        Some(size) => among_ranks(arguments, &cases, gpus, size as usize),
        None => between_two(arguments, &cases, gpus),
    };
    let Some((rows, setting)) = measured? else { return Ok(()) };
    report::print(&arguments.format, &rows, &setting)?;
    arguments.svg.as_ref().map_or(Ok(()), |path| chart::draw(path, &rows, &setting))
}

/// The rows and the setting in which they were measured. Only the first process has them.
type Measured = Option<(Vec<Row>, String)>;

fn between_two(arguments: &Arguments, cases: &[Case], gpus: usize) -> Outcome<Measured> {
    let mut pair = Pair::start()?;
    let tools = (gpus > 0).then(|| Toolbox::new(0)).transpose()?;
    let options = arguments.blocks.map_or(StreamOptions::new(), |blocks| StreamOptions::new().blocks(blocks));
    let mut bench = Bench { control: pair.channel(RingSpec::new().slot_bytes(16))?, pair, options };
    let rows = sweep(cases, &[], |case, bytes| {
        if case.is_collective() {
            return Collectives::new(bench.pair.group()?, tools.as_ref(), Settings::default())?.measure(case, bytes);
        }
        Ok(Row { case, bytes, figure: bench.measure(case, bytes, tools.as_ref())? })
    })?;
    let is_first = bench.pair.is_first();
    bench.pair.finish()?;
    Ok(is_first.then(|| (rows, setting(tools.as_ref(), 2, 1))))
}

/// One group serves the whole sweep.
fn among_ranks(arguments: &Arguments, cases: &[Case], gpus: usize, size: usize) -> Outcome<Measured> {
    ranks::run(size, |group| {
        let tools = (gpus > 0).then(|| Toolbox::new(group.rank() % gpus)).transpose()?;
        let longest = cases.iter().flat_map(|&case| sizes_of(case, &arguments.sizes)).max();
        let (is_eager, way) = (arguments.eager, arguments.way.as_deref());
        let pooled_up_to = longest.copied().filter(|_| arguments.pooled);
        let mut collectives = Collectives::new(group, tools.as_ref(), Settings { is_eager, pooled_up_to, way })?;
        let rows = sweep(cases, &arguments.sizes, |case, bytes| collectives.measure(case, bytes))?;
        let launched = if arguments.eager || tools.is_none() { "call by call" } else { "replayed from a graph" };
        let tuned = collectives.tuning.map_or(String::new(), |took| format!(", tuned in {} ms", took.as_millis()));
        let pooled = if arguments.pooled { ", in pools" } else { "" };
        Ok((
            rows,
            format!("{size} ranks, {}, {launched}{pooled}{tuned}", setting(tools.as_ref(), size, gpus.min(size))),
        ))
    })
}

fn setting(tools: Option<&Toolbox>, processes: usize, gpus: usize) -> String {
    let Some(Toolbox { gpu, .. }) = tools else { return "host memory".into() };
    let sharing = match gpu.is_under_mps() {
        true => "under MPS",
        false if processes > gpus => "time-sliced",
        false => "a GPU each",
    };
    format!("{}{}, {sharing}", if gpus > 1 { format!("{gpus} × ") } else { String::new() }, gpu.name())
}

/// Any `sizes` replace the case's own, except that a barrier has none.
fn sizes_of(case: Case, sizes: &[usize]) -> &[usize] {
    if sizes.is_empty() || case == Case::Barrier { case.sizes() } else { sizes }
}

fn sweep(cases: &[Case], sizes: &[usize], mut measure: impl FnMut(Case, usize) -> Outcome<Row>) -> Outcome<Vec<Row>> {
    let steps: Vec<_> =
        cases.iter().flat_map(|&case| sizes_of(case, sizes).iter().map(move |&bytes| (case, bytes))).collect();
    let progress = if role().is_none() { ProgressBar::new(steps.len() as u64) } else { ProgressBar::hidden() };
    progress.set_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?);
    let mut rows = Vec::new();
    for (case, bytes) in steps {
        let step = format!("{} {}", case.name(), show_size(bytes));
        progress.set_message(step.clone());
        rows.push(measure(case, bytes).map_err(|error| format!("{step}: {error}"))?);
        progress.inc(1);
    }
    progress.finish_and_clear();
    Ok(rows)
}

/// Says too how many GPUs they may use.
fn choose_cases(arguments: &Arguments) -> Outcome<(Vec<Case>, usize)> {
    let (asked, mut cases) = (&arguments.cases, Case::value_variants().to_vec());
    cases.retain(|case| match arguments.ranks {
        _ if !asked.is_empty() => asked.contains(case),
        Some(_) => case.is_collective(),
        None => *case <= Case::AllReduce,
    });
    match cases.iter().any(|&case| case != Case::Host).then(gpu_count) {
        None => Ok((cases, 0)),
        Some(Ok(gpus)) => Ok((cases, gpus)),
        Some(Err(error)) if cases.iter().all(|&case| case == Case::Host || case.is_collective()) => {
            note(format!("Running collectives in host memory ({error})."));
            Ok((cases, 0))
        }
        Some(Err(error)) if asked.is_empty() => {
            note(format!("Running only the `host` case ({error})."));
            Ok((vec![Case::Host], 0))
        }
        Some(Err(error)) => Err(error.into()),
    }
}

impl Bench {
    fn measure(&mut self, case: Case, bytes: usize, tools: Option<&Toolbox>) -> Outcome<Figure> {
        let Some(tools) = tools.filter(|_| case != Case::Host) else { return self.resident(case, bytes, None) };
        match case {
            Case::Stream | Case::StreamGraph => self.stream_round_trip(tools, bytes, case == Case::StreamGraph),
            Case::InPlace => self.in_place_round_trip(tools, bytes),
            Case::Bandwidth => self.bandwidth(tools, bytes),
            Case::HostToGpu => self.host_to_gpu(tools, bytes),
            _ => self.resident(case, bytes, Some(tools)),
        }
    }

    /// Each figure is the statistic that its floor reports: a median between CPUs, else a mean.
    fn resident(&mut self, case: Case, bytes: usize, tools: Option<&Toolbox>) -> Outcome<Figure> {
        let take_turns = case == Case::Kernel && tools.is_some_and(|tools| !tools.gpu.is_under_mps());
        let rounds =
            Rounds { bytes, count: if take_turns { 50 } else { ((256 * MIB / bytes) as u64).clamp(500, 100_000) } };
        let spec =
            if case == Case::Kernel { RingSpec::new().gpu(0).slots(64).slot_bytes(64 * KIB) } else { RingSpec::new() };
        let channel = self.pair.channel(spec)?;
        let us = match (case, tools, self.pair.is_first()) {
            (Case::Kernel, Some(tools), true) => rounds.ping_from_kernel(channel, tools)?.mean_us(),
            (_, Some(_), true) => rounds.ping_from_cpu(channel)?.mean_us(),
            (_, None, true) => rounds.ping_from_cpu(channel)?.quantile_us(0.5),
            (_, Some(tools), false) => rounds.echo_from_kernel(channel, tools).map(|()| 0.0)?,
            (_, None, false) => rounds.echo_from_cpu(channel).map(|()| 0.0)?,
        };
        Ok(Figure::RoundTripUs(us))
    }

    fn stream_ends(&mut self, tools: &Toolbox, spec: RingSpec) -> Outcome<(StreamProducer, StreamConsumer)> {
        let (tx, rx) = self.pair.channel(spec)?.split();
        let ends = (tx.for_streams_with(&tools.gpu, self.options)?, rx.for_streams_with(&tools.gpu, self.options)?);
        self.barrier()?;
        Ok(ends)
    }

    fn barrier(&mut self) -> Outcome {
        super::pair::barrier(&mut self.control)
    }

    /// Seconds from when both processes are ready until this one's stream is idle.
    fn time(&mut self, tools: &Toolbox, work: impl FnOnce() -> Outcome) -> Outcome<f64> {
        tools.stream.synchronize()?;
        self.barrier()?;
        let started = std::time::Instant::now();
        work()?;
        tools.stream.synchronize()?;
        Ok(started.elapsed().as_secs_f64())
    }
}
