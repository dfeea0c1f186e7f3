//! Random collectives, batches of them and sends back to back, with awkward bits, lengths and addresses, each checked on the GPU.
//! `WARPRING_MIXED_CALLS` says how many each group makes.

use std::time::Duration;

use warpring::bindings::tagged::Message;
use warpring::bindings::{Collective, Communicator, GroupOptions, Kind, Member, Span, Task};
use warpring::{DType, Op};

use cudarc::driver::result::memcpy_htod_async;
use warpring::MemoryPool;

use super::*;

/// `KEY` in cuda/kernels/collective/low_latency.cuh, which as a low-latency word looks empty.
const KEY: u64 = 0xfff7_a5c3_ffd9_6e1b;
const AWKWARD: [u64; 6] = [KEY, 0, !0, 0x8000_0000_8000_0000, 0x8000_8000_8000_8000, 0x7fc0_7fc0_7fc0_0001];
/// An input starts with this many bytes of nothing else.
const ALL_AWKWARD: usize = 2048;
const LONGEST: usize = 9 << 20;
const INPUT_BYTES: usize = LONGEST + (1 << 20);
const OUTPUT_BYTES: usize = LONGEST + 4096;
/// Calls between checks, each with an output of its own.
const BURST: usize = 4;
/// By `Combine` in mixed_calls.cu, which has a copy first.
const REDUCTIONS: [(DType, Op); 4] =
    [(DType::F32, Op::Sum), (DType::BF16, Op::Sum), (DType::U64, Op::Sum), (DType::U8, Op::Xor)];
const KINDS: [Kind; 10] = {
    use Kind::*;
    [AllReduce, AllReduce, ReduceScatter, Reduce, Broadcast, AllGather, AllToAll, AllToAll, Gather, Scatter]
};

/// Awkward words lie at the same places in every rank, and often the others have zero, so that sums are awkward too.
fn input_of(rank: usize) -> Vec<u64> {
    let (mut shared, mut own) = (fastrand::Rng::with_seed(99), fastrand::Rng::with_seed(rank as u64));
    let word = |at: usize| match (shared.usize(..if at < ALL_AWKWARD / 8 { 12 } else { 4096 }), own.u64(..)) {
        (6..12, _) if rank > 0 => 0,
        (choice @ ..12, _) => AWKWARD[choice % 6],
        (_, any) => any,
    };
    (0..INPUT_BYTES / 8).map(word).collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Usual,
    /// The calls are larger, and each burst goes other ways than tuning chose.
    EveryWay,
    /// The calls are larger, and their buffers lie in pools.
    Pooled,
}

const WAYS: [&str; 8] = [
    "copied-shared,copied",
    "low-latency",
    "low-latency-shared",
    "pulled-0,pushed-0",
    "copied",
    "pushed-shared-1,pushed-1",
    "pulled-shared-1,pulled-1",
    "pulled-shared-3,pushed-shared-2,pulled-2,pushed-3",
];

/// Every rank draws the same.
#[derive(Debug, Clone, Copy)]
struct Draw {
    kind: Kind,
    combine: usize,
    root: usize,
    /// Of one part.
    bytes: usize,
    input_at: usize,
    is_in_place: bool,
    /// Shortens an all-to-all's parts.
    unevenness: Option<usize>,
    skews: u64,
    /// An all-to-all goes as sends and receives, and a call that can be cut up as a batch of that many.
    pieces: usize,
}

impl Draw {
    fn new(random: &mut fastrand::Rng, size: usize, mode: Mode) -> Self {
        let kind = KINDS[random.usize(..KINDS.len())];
        let combine = if kind.reduces() { random.usize(1..=REDUCTIONS.len()) } else { 0 };
        let item = combine.checked_sub(1).map_or(1, |at| REDUCTIONS[at].0.size());
        let is_whole = matches!(kind, Kind::AllReduce | Kind::Reduce | Kind::Broadcast);
        // The thresholds are powers of two, alone or times or over the number of ranks.
        let near = match random.usize(..if mode == Mode::Usual { 100 } else { 3 }) {
            0 => [1 << random.u32(13..=23), (1 << random.u32(13..=20)) * size, (1 << random.u32(13..=23)) / size]
                [random.usize(..3)],
            _ => random.usize(..8 << 10) >> random.u32(..10),
        };
        let beside = [0, 1, 16, 17][random.usize(..4)] * item;
        let bytes = if random.bool() { near + beside } else { near.saturating_sub(beside) };
        let is_neat = mode == Mode::Pooled && random.u8(..4) > 0;
        let alignment = if is_neat || random.bool() { 16 } else { item };
        Self {
            kind,
            combine,
            root: random.usize(..size),
            bytes: bytes.min(if is_whole { LONGEST } else { LONGEST / size }) / item * item,
            input_at: if random.u8(..) == 0 {
                0
            } else {
                random.usize(..INPUT_BYTES - LONGEST) / alignment * alignment
            },
            is_in_place: is_whole && kind != Kind::Reduce && random.bool(),
            unevenness: (kind == Kind::AllToAll && random.bool()).then(|| random.usize(..4)),
            skews: if is_neat || random.bool() {
                0
            } else {
                random.u64(..) & (0x0101_0101_0101_0101 * (16 - item as u64))
            },
            pieces: if random.u8(..4) == 0 { random.usize(2..=5) } else { 1 },
        }
    }

    fn shift(&self, from: usize, to: usize) -> usize {
        self.unevenness.map_or(0, |salt| [0, 1, 5, 40][(from + 3 * to + salt) % 4])
    }
}

/// Each piece is longer than the one before.
fn cut_up(span: Span, pieces: usize, item: usize) -> impl Iterator<Item = Span> {
    let edge = move |at: usize| span.len / item * at * at / (pieces * pieces) * item;
    (0..pieces).map(move |at| Span { address: span.address + edge(at) as u64, len: edge(at + 1) - edge(at) })
}

struct Rank {
    group: Communicator,
    tools: Toolbox,
    place: UserKernel,
    check: UserKernel,
    /// Every rank's, one after another.
    inputs: u64,
    outputs: u64,
    _memory: Vec<Box<dyn std::any::Any>>,
    first_wrong: CudaSlice<u64>,
}

impl Rank {
    fn join(name: &str, rank: usize, size: usize, mode: Mode) -> Self {
        let tools = tools();
        let kernels = UserKernels::of(&tools, include_str!("mixed_calls.cu"));
        let pool = MemoryPool::on_gpu(&tools.gpu);
        let mut memory = Vec::<Box<dyn std::any::Any>>::new();
        let mut upload = |bytes: &[u8]| {
            let address;
            if mode == Mode::Pooled {
                let buffer = pool.alloc(bytes.len()).unwrap();
                address = buffer.address();
                memory.push(Box::new(buffer));
            } else {
                let buffer = tools.stream.alloc_zeros::<u8>(bytes.len()).unwrap();
                address = tools.address(&buffer);
                memory.push(Box::new(buffer));
            }
            // SAFETY: it has that length, and the driver has staged the bytes when this returns.
            unsafe { memcpy_htod_async(address, bytes, tools.stream.cu_stream()) }.unwrap();
            address
        };
        let mut joined = Self {
            place: kernels.get("place"),
            check: kernels.get("check"),
            inputs: upload(bytemuck::cast_slice(&Vec::from_iter((0..size).flat_map(input_of)))),
            outputs: upload(&vec![0x5a; BURST * OUTPUT_BYTES]),
            _memory: memory,
            first_wrong: tools.stream.clone_htod(&[u64::MAX]).unwrap(),
            group: Communicator::join(Member::new(name, rank, size).unwrap(), GroupOptions::on(None).unwrap(), LONG)
                .unwrap()
                .for_streams(tools.gpu, LONG)
                .unwrap(),
            tools,
        };
        if mode == Mode::Pooled {
            joined.group.register(&pool, LONG).unwrap();
        }
        joined
    }

    fn input(&self, draw: &Draw, rank: usize) -> u64 {
        self.inputs + (rank * INPUT_BYTES + draw.input_at) as u64
    }

    fn output(&self, draw: &Draw, number: usize) -> u64 {
        let skew = draw.skews.to_le_bytes()[self.group.member().rank];
        self.outputs + (number % BURST * OUTPUT_BYTES + 256) as u64 + u64::from(skew)
    }

    fn run(&self, kernel: &UserKernel, bytes: usize, words: &[u64]) {
        kernel.launch(&self.tools.stream, (bytes.div_ceil(1024).clamp(1, 64) as u32, 256), None, words);
    }

    fn call(&mut self, draw: &Draw, number: usize) {
        let (&Draw { kind, root, bytes, .. }, rank, size) = (draw, self.group.member().rank, self.group.member().size);
        let (mut input, output) = (self.input(draw, rank), self.output(draw, number));
        if draw.is_in_place {
            self.run(&self.place, bytes, &[output, input, bytes as u64]);
            input = output;
        }
        let spans = |address: u64, is_by_rank: bool, shift: &dyn Fn(usize) -> usize| -> Vec<_> {
            let part = |peer: usize| Span { address: address + (peer * bytes) as u64, len: bytes >> shift(peer) };
            match kind {
                Kind::AllToAll => (0..size).map(part).collect(),
                _ => vec![Span { address, len: if is_by_rank { size * bytes } else { bytes } }],
            }
        };
        let inputs = &spans(input, matches!(kind, Kind::ReduceScatter | Kind::Scatter), &|to| draw.shift(rank, to));
        let outputs = &spans(output, matches!(kind, Kind::AllGather | Kind::Gather), &|from| draw.shift(from, rank));
        let (dtype, op) = draw.combine.checked_sub(1).map_or((DType::U8, Op::Sum), |at| REDUCTIONS[at]);
        let cut =
            |spans: &[Span]| Vec::from_iter(spans.iter().flat_map(|&span| cut_up(span, draw.pieces, dtype.size())));
        // SAFETY: the toolbox outlives the group.
        let (call, stream) =
            (Collective { kind, dtype, op, root, inputs, outputs }, &unsafe { self.tools.raw_stream() });
        let (from, to) = (cut(inputs), cut(outputs));
        let outcome = match kind {
            Kind::AllToAll if draw.pieces > 1 => {
                let of = |is_send| {
                    move |(at, &span): (usize, &Span)| Message { is_send, peer: at / draw.pieces, span, dtype }
                };
                let (sends, receives) = (from.iter().enumerate().map(of(true)), to.iter().enumerate().map(of(false)));
                let mut messages = Vec::from_iter(sends.chain(receives));
                messages.rotate_left((rank + number) % 2 * from.len());
                // SAFETY: the buffers and the toolbox outlive the work.
                unsafe { self.group.send_recv(&messages, stream, LONG) }
            }
            Kind::AllReduce => {
                let task = |(inputs, outputs)| Task::Collective(Collective { inputs, outputs, ..call });
                // SAFETY: as above.
                unsafe { self.group.submit(&Vec::from_iter(from.chunks(1).zip(to.chunks(1)).map(task)), stream, LONG) }
            }
            // SAFETY: as above.
            _ => unsafe { self.group.submit(&[Task::Collective(call)], stream, LONG) },
        };
        outcome.unwrap_or_else(|error| panic!("{draw:?}: {error}"));
    }

    fn check(&self, draw: &Draw, number: usize) {
        let (&Draw { kind, root, .. }, rank, size) = (draw, self.group.member().rank, self.group.member().size);
        let bytes = if matches!(kind, Kind::Reduce | Kind::Gather) && rank != root { 0 } else { draw.bytes };
        let (first, ranks) = if matches!(kind, Kind::Broadcast | Kind::Scatter) { (root, 1) } else { (0, size) };
        let part = if matches!(kind, Kind::ReduceScatter | Kind::Scatter | Kind::AllToAll) { rank } else { 0 };
        let shifts = (0..size).map(|from| draw.shift(from, rank) << (8 * from)).sum();
        let buffers = [self.output(draw, number), self.input(draw, first) + (part * bytes) as u64];
        let numbers = [INPUT_BYTES, ranks, bytes, shifts, draw.combine, number].map(|number| number as u64);
        self.run(
            &self.check,
            ranks * bytes,
            &[&buffers[..], &numbers, &[self.tools.address(&self.first_wrong)]].concat(),
        );
    }

    fn play(&mut self, calls: usize, mode: Mode) {
        let (rank, size) = (self.group.member().rank, self.group.member().size);
        let mut random = fastrand::Rng::with_seed(size as u64);
        let draws: Vec<_> = (0..calls).map(|_| Draw::new(&mut random, size, mode)).collect();
        let numbered: Vec<_> = draws.iter().enumerate().collect();
        for burst in numbered.chunks(BURST) {
            let late = random.usize(..64 * size);
            if mode == Mode::EveryWay {
                self.group.force_ways(WAYS[random.usize(..WAYS.len())]);
            }
            for &(number, draw) in burst {
                if late == rank && number % BURST == 1 {
                    self.group.synchronize().unwrap();
                    std::thread::sleep(Duration::from_micros(random.clone().u64(..1000)));
                }
                self.call(draw, number);
            }
            burst.iter().for_each(|&(number, draw)| self.check(draw, number));
        }
        self.finish(&draws);
    }

    /// The other ranks queue a call and the next while rank 0 sleeps, so both grids may be waiting on the GPU.
    fn play_with_rank_0_late(&mut self) {
        let (kinds, parts) = ([Kind::AllReduce, Kind::AllGather, Kind::AllToAll], [16 << 10, 128 << 10, 1 << 20]);
        let draw = |kind: Kind, bytes| Draw {
            kind,
            combine: usize::from(kind.reduces()),
            root: 0,
            bytes,
            input_at: 0,
            is_in_place: false,
            unevenness: None,
            skews: 0,
            pieces: 1,
        };
        let pairs = kinds.into_iter().flat_map(|kind| parts.map(|bytes| [draw(kinds[1], 16 << 10), draw(kind, bytes)]));
        let draws: Vec<_> = pairs.flatten().collect();
        for first in (0..draws.len()).step_by(2) {
            self.group.synchronize().unwrap();
            std::thread::sleep(Duration::from_millis(if self.group.member().rank == 0 { 20 } else { 0 }));
            (first..first + 2).for_each(|number| self.call(&draws[number], number));
            (first..first + 2).for_each(|number| self.check(&draws[number], number));
        }
        self.finish(&draws);
    }

    fn finish(&mut self, draws: &[Draw]) {
        self.group.synchronize().unwrap();
        let first_wrong = self.tools.stream.clone_dtoh(&self.first_wrong).unwrap()[0] as usize;
        let (rank, size) = (self.group.member().rank, self.group.member().size);
        assert!(first_wrong == usize::MAX, "rank {rank} of {size}, call {first_wrong}: {:?}", draws[first_wrong]);
    }
}

fn mix(sizes: &[usize], share: usize, mode: Mode, prepare: fn()) {
    let scene = Scene::lasting(10 * LONG);
    let role = scene.role(|place| {
        prepare();
        let (rank, size) = place.split_once('/').unwrap();
        let mut rank = Rank::join(&scene.name("g"), rank.parse().unwrap(), size.parse().unwrap(), mode);
        let usual = if rank.tools.gpu.is_under_mps() { 10_000 } else { 600 };
        let calls = std::env::var("WARPRING_MIXED_CALLS").map_or(usual, |calls| calls.parse().unwrap());
        rank.play_with_rank_0_late();
        rank.play(calls / share, mode);
        machine::assert_only_own_gpu_is_open();
    });
    for &size in sizes {
        let ranks: Vec<_> = (0..size).map(|rank| role.start_at(rank, format!("{rank}/{size}"))).collect();
        ranks.into_iter().for_each(Peer::finish);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn mixed_calls_are_exact() {
    mix(&[2, 3, 4, 6, 8], 1, Mode::Usual, || ());
}

#[test]
#[ignore = "needs a GPU"]
fn mixed_calls_through_host_memory_are_exact() {
    mix(&[4], 4, Mode::Usual, ask_for_the_host_path);
}

#[test]
#[ignore = "needs a GPU"]
fn mixed_calls_are_exact_whichever_way_each_goes() {
    match machine::gpu_count() {
        1 => mix(&[2, 3, 8], 8, Mode::EveryWay, ask_for_the_host_path),
        gpus => mix(&[2, gpus.min(3), gpus], 8, Mode::EveryWay, || ()),
    }
}

#[test]
#[ignore = "needs a GPU"]
fn mixed_calls_in_registered_pools_are_exact() {
    mix(&[2, 3, 8], 4, Mode::Pooled, || ());
}
