//! `verify`: known data over every kind of memory, between every pair of drivers, both ways.

use std::time::Duration;

use indicatif::ProgressBar;
use serde_json::json;

use super::any_end::{AnyConsumer, AnyProducer, Drive};
use super::mps::AlreadyReported;
use super::pair::{Pair, TIMEOUT};
use super::pattern::{filled, is_filled};
use super::toolbox::Toolbox;
use super::values::gpu_count;
use super::{Format, Outcome, complain};
use crate::{Channel, Error, Handles, RingSpec};

/// Empty, packets, one slot, several, and more than the ring's 8 slots of 4 KiB.
const SIZES: [usize; 14] = [0, 1, 7, 8, 9, 15, 16, 17, 199, 4095, 4096, 4097, 32768, 100_003];
const PATH_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Succeed on a machine with no GPU, after checking host memory alone
    #[arg(long)]
    allow_host_only: bool,
    #[command(flatten)]
    format: Format,
}

/// The first process receives on GPU `to`, and the second sends from GPU `from`.
#[derive(Clone, Copy)]
struct Path {
    handles: Option<Handles>,
    producer: Drive,
    consumer: Drive,
    from: usize,
    to: usize,
}

impl Path {
    fn memory(&self) -> &'static str {
        match self.handles {
            None => "host",
            Some(Handles::Vmm) => "gpu-vmm",
            Some(Handles::Ipc) => "gpu-ipc",
        }
    }
}

fn paths(tools: &[Toolbox]) -> Vec<Path> {
    let mut paths = Vec::new();
    if tools.is_empty() {
        paths.push(Path { handles: None, producer: Drive::Cpu, consumer: Drive::Cpu, from: 0, to: 0 });
    }
    for (from, to) in (0..tools.len()).flat_map(|from| (0..tools.len()).map(move |to| (from, to))) {
        let (sender, owner) = (tools[from].gpu, tools[to].gpu);
        let is_linked = from == to || sender.can_access(&owner);
        let kinds = [(None, true), (Some(Handles::Vmm), is_linked && owner.has_vmm()), (Some(Handles::Ipc), is_linked)];
        for (handles, _) in kinds.into_iter().filter(|(_, exists)| *exists) {
            for (producer, consumer) in Drive::ALL.into_iter().flat_map(|one| Drive::ALL.map(|other| (one, other))) {
                // Between two GPUs only the link is new, so one pairing of each kind is enough.
                if from == to || (producer == consumer && producer != Drive::Cpu) {
                    paths.push(Path { handles, producer, consumer, from, to });
                }
            }
        }
    }
    paths
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    let gpus = gpu_count();
    let mut pair = Pair::start()?;
    let tools = (0..*gpus.as_ref().unwrap_or(&0)).map(Toolbox::new).collect::<Outcome<Vec<_>>>()?;
    let paths = paths(&tools);
    let progress = if pair.is_first() { ProgressBar::new(paths.len() as u64) } else { ProgressBar::hidden() };
    let mut results = Vec::new();
    for path in paths {
        let small = RingSpec::new().slots(8).slot_bytes(4096);
        let spec =
            path.handles.filter(|_| pair.is_first()).map_or(small, |handles| small.gpu(path.to).handles(handles));
        let outcome = pair.channel(spec).and_then(|channel| {
            if pair.is_first() {
                receive(channel, path, tools.get(path.to))
            } else {
                send(channel, path, tools.get(path.from))
            }
        });
        // Each process sees the path fail, in its set-up too, and the other paths still get their turn.
        match outcome {
            Err(error) if error.is::<AlreadyReported>() => return Err(error),
            Err(error) if !pair.is_first() => complain(error),
            outcome => results.push((path, outcome.err().map(|error| error.to_string()))),
        }
        progress.inc(1);
    }
    progress.finish_and_clear();
    if !pair.is_first() {
        return Ok(());
    }
    let finished = pair.finish();
    let failed = results.iter().filter(|(_, error)| error.is_some()).count();
    let missing_gpu = gpus.err().filter(|_| !arguments.allow_host_only);
    report(&arguments.format, &results, tools.len(), failed == 0 && missing_gpu.is_none() && finished.is_ok())?;
    match (failed, missing_gpu) {
        (0, None) => finished,
        (0, Some(error)) => {
            Err(format!("{error}; only host memory was checked, which --allow-host-only accepts").into())
        }
        _ => Err(format!("{failed} of {} paths failed", results.len()).into()),
    }
}

fn send(channel: Channel, path: Path, tools: Option<&Toolbox>) -> Outcome {
    let mut tx = AnyProducer::new(channel.split().0, path.producer, tools, PATH_TIMEOUT)?;
    for (index, bytes) in SIZES.into_iter().chain(SIZES).enumerate() {
        // A tag keeps a small message from travelling as a packet.
        tx.send(&filled(bytes, index as u64), (index / SIZES.len()) as u64)?;
    }
    Ok(tx.close(TIMEOUT)?)
}

fn receive(channel: Channel, path: Path, tools: Option<&Toolbox>) -> Outcome {
    let mut rx = AnyConsumer::new(channel.split().1, path.consumer, tools, PATH_TIMEOUT)?;
    for (index, bytes) in SIZES.into_iter().chain(SIZES).enumerate() {
        if !is_filled(&rx.recv(bytes)?, index as u64) {
            return Err(format!("a message of {bytes} bytes arrived with the wrong contents").into());
        }
    }
    match rx.recv(0) {
        Err(error) if matches!(error.downcast_ref(), Some(Error::Closed { .. })) => Ok(()),
        Err(error) => Err(error),
        Ok(_) => Err("a message arrived that was never sent".into()),
    }
}

fn report(format: &Format, results: &[(Path, Option<String>)], gpus: usize, ok: bool) -> Outcome {
    let gpu = |ordinal: usize| (gpus > 0).then_some(ordinal);
    let rows = results.iter().map(|(path, error)| {
        json!({
            "memory": path.memory(), "producer": path.producer.name(), "consumer": path.consumer.name(),
            "from_gpu": gpu(path.from), "to_gpu": gpu(path.to), "ok": error.is_none(), "error": error,
        })
    });
    format.print(&json!({ "ok": ok, "gpus": gpus, "paths": rows.collect::<Vec<_>>() }), || {
        let lines = results.iter().map(|(path, error)| {
            let place = if gpus > 0 { format!("GPU {} to {}", path.from, path.to) } else { String::new() };
            let verdict = error.as_ref().map_or("ok".into(), |error| format!("FAILED: {error}"));
            format!(
                "{:<8} {:<11} to {:<11} {place}  {verdict}",
                path.memory(),
                path.producer.name(),
                path.consumer.name()
            )
        });
        lines.collect()
    })
}
