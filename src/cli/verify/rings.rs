//! The ring checks: known data over every kind of memory, between every pair of drivers, both ways.

use std::time::Duration;

use indicatif::ProgressBar;

use crate::cli::any_end::{AnyConsumer, AnyProducer, Drive};
use crate::cli::mps::AlreadyReported;
use crate::cli::pair::{Pair, TIMEOUT};
use crate::cli::pattern::{filled, is_filled};
use crate::cli::toolbox::Toolbox;
use crate::cli::{Outcome, complain};
use crate::{Channel, Error, Handles, RingSpec};

/// Empty, packets, one slot, several, and more than the ring's 8 slots of 4 KiB.
const SIZES: [usize; 14] = [0, 1, 7, 8, 9, 15, 16, 17, 199, 4095, 4096, 4097, 32768, 100_003];
const PATH_TIMEOUT: Duration = Duration::from_secs(10);

/// The first process receives on GPU `to`, and the second sends from GPU `from`.
#[derive(Clone, Copy)]
pub(super) struct Path {
    pub handles: Option<Handles>,
    pub producer: Drive,
    pub consumer: Drive,
    pub from: usize,
    pub to: usize,
}

pub(super) struct Rings {
    /// Each path, with the cause if it failed.
    pub paths: Vec<(Path, Option<String>)>,
    /// Why the second process ended badly.
    pub error: Option<String>,
}

impl Path {
    pub fn memory(&self) -> &'static str {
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

/// The second process gets `None`.
pub(super) fn check(gpus: usize) -> Outcome<Option<Rings>> {
    let mut pair = Pair::start()?;
    let tools = (0..gpus).map(Toolbox::new).collect::<Outcome<Vec<_>>>()?;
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
    Ok(pair.is_first().then(|| Rings { paths: results, error: pair.finish().err().map(|error| error.to_string()) }))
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
