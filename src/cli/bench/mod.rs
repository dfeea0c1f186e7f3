//! `bench`: every path over a sweep of sizes, between two processes on GPU 0.

mod all_reduce;
mod bulk;
mod chart;
mod streams;

use std::path::PathBuf;

use clap::ValueEnum;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use super::pair::Pair;
use super::round_trip::Rounds;
use super::toolbox::Toolbox;
use super::values::{gpu_count, show_size};
use super::{Format, Outcome, mps, note};
use crate::{Channel, RingSpec, StreamConsumer, StreamOptions, StreamProducer};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Case {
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
    /// A sum of f32 between two ranks, replayed from a graph; in host memory if there is no GPU
    AllReduce,
}

impl Case {
    fn name(self) -> String {
        self.to_possible_value().expect("no case is hidden").get_name().into()
    }

    fn sizes(self) -> &'static [usize] {
        match self {
            Self::Host => &[8, 4 * KIB, 64 * KIB, MIB],
            Self::CpuKernel | Self::Kernel => &[8, 4 * KIB, 64 * KIB],
            Self::Stream | Self::StreamGraph => &[8, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB],
            Self::InPlace => &[4 * KIB, 64 * MIB],
            Self::Bandwidth | Self::HostToGpu => &[1024 * MIB],
            Self::AllReduce => &[4 * KIB, 64 * KIB, MIB, 16 * MIB, 256 * MIB],
        }
    }
}

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A case to run; may be repeated [default: all that this machine can run]
    #[arg(long = "case", value_name = "NAME", value_enum)]
    cases: Vec<Case>,
    /// Run both processes under a private MPS daemon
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

#[derive(Clone, Copy)]
enum Figure {
    RoundTripUs(f64),
    CollectiveUs(f64),
    Gbps(f64),
}

struct Row {
    case: Case,
    bytes: usize,
    figure: Figure,
}

/// One process's side of the run. Only the first one's figures are reported.
struct Bench {
    pair: Pair,
    /// For barriers.
    control: Channel,
    options: StreamOptions,
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    if let Some(outcome) = mps::rerun_if(arguments.mps) {
        return outcome;
    }
    let (cases, uses_gpu) = choose_cases(&arguments.cases)?;
    let mut pair = Pair::start()?;
    let tools = uses_gpu.then(|| Toolbox::new(0)).transpose()?;
    let options = arguments.blocks.map_or(StreamOptions::new(), |blocks| StreamOptions::new().blocks(blocks));
    let mut bench = Bench { control: pair.channel(RingSpec::new().slot_bytes(16))?, pair, options };
    let steps: Vec<_> = cases.iter().flat_map(|&case| case.sizes().iter().map(move |&bytes| (case, bytes))).collect();
    let progress = if bench.pair.is_first() { ProgressBar::new(steps.len() as u64) } else { ProgressBar::hidden() };
    progress.set_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?);
    let mut rows = Vec::new();
    for (case, bytes) in steps {
        let step = format!("{} {}", case.name(), show_size(bytes));
        progress.set_message(step.clone());
        let figure = bench.measure(case, bytes, tools.as_ref()).map_err(|error| format!("{step}: {error}"))?;
        rows.push(Row { case, bytes, figure });
        progress.inc(1);
    }
    progress.finish_and_clear();
    if !bench.pair.is_first() {
        return Ok(());
    }
    bench.pair.finish()?;
    let setting = tools.map_or("host memory".into(), |tools| {
        format!("{}, {}", tools.gpu.name(), if tools.gpu.is_under_mps() { "under MPS" } else { "time-sliced" })
    });
    report(&arguments.format, &rows, &setting)?;
    arguments.svg.as_ref().map_or(Ok(()), |path| chart::draw(path, &rows, &setting))
}

/// Says too whether they use a GPU.
fn choose_cases(asked: &[Case]) -> Outcome<(Vec<Case>, bool)> {
    let mut cases = Case::value_variants().to_vec();
    cases.retain(|case| asked.is_empty() || asked.contains(case));
    match cases.iter().any(|&case| case != Case::Host).then(gpu_count) {
        Some(Err(error)) if asked.is_empty() => {
            note(format!("Running only the `host` case ({error})."));
            Ok((vec![Case::Host], false))
        }
        Some(Err(error)) if cases.iter().all(|case| matches!(case, Case::Host | Case::AllReduce)) => {
            note(format!("Running `all-reduce` in host memory ({error})."));
            Ok((cases, false))
        }
        Some(Err(error)) => Err(error.into()),
        found => Ok((cases, found.is_some())),
    }
}

fn report(format: &Format, rows: &[Row], setting: &str) -> Outcome {
    let to_json = |row: &Row| match row.figure {
        Figure::RoundTripUs(us) | Figure::CollectiveUs(us) => {
            json!({ "case": row.case.name(), "bytes": row.bytes, "us": (us * 1e3).round() / 1e3 })
        }
        Figure::Gbps(gbps) => {
            json!({ "case": row.case.name(), "bytes": row.bytes, "gbps": (gbps * 10.0).round() / 10.0 })
        }
    };
    let to_line = |row: &Row| {
        let figure = match row.figure {
            Figure::RoundTripUs(us) => format!("{us:10.3} µs a round trip"),
            Figure::CollectiveUs(us) => format!("{us:10.3} µs a call"),
            Figure::Gbps(gbps) => format!("{gbps:10.1} GB/s"),
        };
        format!("{:<13}{:>8}{figure}", row.case.name(), show_size(row.bytes))
    };
    format.print(&rows.iter().map(to_json).collect(), || {
        [setting.to_owned()].into_iter().chain(rows.iter().map(to_line)).collect()
    })
}

impl Bench {
    fn measure(&mut self, case: Case, bytes: usize, tools: Option<&Toolbox>) -> Outcome<Figure> {
        if case == Case::AllReduce {
            return self.all_reduce(tools, bytes);
        }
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
