use serde_json::json;

use super::pair::Pair;
use super::round_trip::Rounds;
use super::toolbox::Toolbox;
use super::values::{self, HandleKind, Memory, show_size};
use super::{Format, Outcome, mps, note};
use crate::{Gpu, RingSpec};

/// Spinning kernels that take turns on one GPU need about 4.5 ms for a round trip.
const MOST_TIME_SLICED_ROUNDS: u64 = 500;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Where the rings live. On a GPU the two ends are resident kernels
    #[arg(long, value_enum, default_value = "auto")]
    memory: Memory,
    /// The payload's size, such as 4096, 4k or 4KiB
    #[arg(long, value_name = "BYTES", default_value = "8", value_parser = values::size)]
    size: usize,
    /// How many round trips to time [default: 100000, fewer for large sizes]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1 << 40))]
    rounds: Option<u64>,
    /// The kind of CUDA handle [default: vmm where the GPU has it]
    #[arg(long, value_enum)]
    handles: Option<HandleKind>,
    /// The GPU of each process
    #[arg(long, value_name = "A,B", value_parser = values::device_pair)]
    devices: Option<[usize; 2]>,
    /// Run both processes under a private MPS daemon, so that they share a GPU without taking turns
    #[arg(long)]
    mps: bool,
    #[command(flatten)]
    format: Format,
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    let needs_gpu = arguments.mps || arguments.handles.is_some() || arguments.devices.is_some();
    if needs_gpu && arguments.memory == Memory::Host {
        return Err("--mps, --handles and --devices are for GPU memory, not --memory host".into());
    }
    if let Some(outcome) = mps::rerun_if(arguments.mps) {
        return outcome;
    }
    let devices = match (if needs_gpu { Memory::Gpu } else { arguments.memory }).gpus()? {
        Ok(count) => Ok(choose_devices(arguments.devices, count)?),
        Err(why) => Err(why),
    };
    let mut rounds =
        Rounds { bytes: arguments.size, count: arguments.rounds.unwrap_or(default_rounds(arguments.size)) };
    match &devices {
        Err(why) => note(format!("Using host memory and two CPU threads ({why}).")),
        Ok([first, second]) if first != second => note(format!("Using resident kernels on {first:?} and {second:?}.")),
        Ok([gpu, _]) if gpu.is_under_mps() => note(format!("Using resident kernels on {gpu:?}, under MPS.")),
        Ok([gpu, _]) => {
            rounds.count = rounds.count.min(MOST_TIME_SLICED_ROUNDS);
            note(format!(
                "Using resident kernels on {gpu:?}, time-sliced, for {} rounds. This is slow because each spinning kernel \
                 keeps the GPU for a whole time slice. Add --mps to let them run together; stream ends park instead.",
                rounds.count
            ))
        }
    };
    let mut pair = Pair::start()?;
    let times = match (&devices, pair.is_first()) {
        (Err(_), true) => rounds.ping_from_cpu(pair.channel(RingSpec::new())?)?,
        (Err(_), false) => return rounds.echo_from_cpu(pair.channel(RingSpec::new())?),
        (Ok(gpus), is_first) => {
            let tools = Toolbox::new(gpus[usize::from(!is_first)].ordinal())?;
            let spec = RingSpec::new().gpu(tools.gpu.ordinal());
            let channel = pair.channel(arguments.handles.map_or(spec, |handles| spec.handles(handles.into())))?;
            if !is_first {
                return rounds.echo_from_kernel(channel, &tools);
            }
            rounds.ping_from_kernel(channel, &tools)?
        }
    };
    pair.finish()?;
    let [p50, p99, p999] = [0.5, 0.99, 0.999].map(|quantile| times.quantile_us(quantile));
    let memory = if devices.is_ok() { "gpu" } else { "host" };
    let report = json!({ "memory": memory, "size": rounds.bytes, "rounds": rounds.count, "p50_us": p50, "p99_us": p99, "p999_us": p999 });
    arguments.format.print(&report, || {
        let (count, size) = (rounds.count, show_size(rounds.bytes));
        vec![format!(
            "{count} round trips of {size}, all checked: p50 {p50:.3} µs, p99 {p99:.3} µs, p99.9 {p999:.3} µs"
        )]
    })
}

fn choose_devices(asked: Option<[usize; 2]>, count: usize) -> Outcome<[Gpu; 2]> {
    let [first, second] = asked.unwrap_or([0, usize::from(count > 1)]);
    let [first, second] = [Gpu::new(first)?, Gpu::new(second)?];
    if asked.is_none() && first != second && !(first.can_access(&second) && second.can_access(&first)) {
        note(format!("{first:?} and {second:?} have no peer access, so only the first is used."));
        return Ok([first; 2]);
    }
    Ok([first, second])
}

fn default_rounds(bytes: usize) -> u64 {
    ((2 << 30) / bytes.max(1) as u64).clamp(5, 100_000)
}
