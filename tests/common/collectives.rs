//! What must hold for a group on the CPU and on a GPU. Each rank is a process.

use std::fmt::Debug;
use std::time::Duration;

use half::{bf16, f16};
use warpring::{DType, Group, GroupHandle, Number, Op, RawBuffer, Result, StreamGroup};

use super::*;
use crate::fails;

#[derive(Debug, Clone)]
pub enum Call {
    Barrier,
    Broadcast(usize),
    BroadcastInto(usize),
    AllReduce(Op),
    Reduce(usize, Op),
    ReduceScatter(Op),
    AllGather,
    Gather(usize),
    Scatter(usize),
    AllToAll(Vec<usize>, Vec<usize>),
    Send(usize),
    Recv(usize),
    /// To the first rank and from the second, each in two halves.
    SendRecv(usize, usize),
}

pub trait Value: Number + PartialEq + Debug {
    const TYPE: DType;
    fn of(number: f64) -> Self;
}

macro_rules! values {
    ($($type:ty, $dtype:ident, $of:expr;)*) => {$(
        impl Value for $type {
            const TYPE: DType = DType::$dtype;
            fn of(number: f64) -> Self {
                $of(number)
            }
        }
    )*};
}

values! {
    f64, F64, |n| n; f32, F32, |n| n as f32; f16, F16, f16::from_f64; bf16, BF16, bf16::from_f64;
    i8, I8, |n| n as i64 as i8; i16, I16, |n| n as i16; i32, I32, |n| n as i32; i64, I64, |n| n as i64;
    u8, U8, |n| n as u64 as u8; u16, U16, |n| n as u16; u32, U32, |n| n as u32; u64, U64, |n| n as u64;
}

pub struct Rank {
    pub host: Group,
    pub gpu: Option<(StreamGroup, Toolbox)>,
    pub timeout: Duration,
    /// How many elements the GPU's buffers start past an aligned address.
    pub skew: usize,
}

impl Rank {
    pub fn join(name: &str, rank: usize, size: usize, on_gpu: bool) -> Self {
        let tools = on_gpu.then(|| Toolbox::new(machine::own_gpu()).unwrap());
        let mut host = Group::join(name, rank, size, LONG).unwrap();
        let gpu = tools.map(|tools| (host.for_streams(&tools.gpu, LONG).unwrap(), tools));
        Self { host, gpu, timeout: LONG, skew: 0 }
    }

    pub fn place(&self) -> (usize, usize) {
        (self.host.rank(), self.host.size())
    }

    pub fn handle(&self) -> GroupHandle {
        self.gpu.as_ref().map_or_else(|| self.host.handle(), |(group, _)| group.handle())
    }

    pub fn split(&mut self, color: Option<u32>, key: i64) -> Option<Self> {
        let host = self.host.split(color, key, LONG).unwrap();
        let gpu = self.gpu.as_mut().and_then(|(group, _)| group.split(color, key, LONG).unwrap());
        let gpu = gpu.map(|group| (group, Toolbox::new(machine::own_gpu()).unwrap()));
        host.map(|host| Self { host, gpu, ..*self })
    }

    /// A call in place works on `output`.
    pub fn call<T: Value>(&mut self, call: Call, mut output: Vec<T>, input: &[T]) -> Result<Vec<T>> {
        if self.gpu.is_some() {
            return self.call_on_gpu(call, output, input);
        }
        let (group, to, timeout) = (&mut self.host, &mut output[..], self.timeout);
        match call {
            Call::Barrier => group.barrier(timeout),
            Call::Broadcast(root) => group.broadcast(to, root, timeout),
            Call::BroadcastInto(root) => group.broadcast_into(to, input, root, timeout),
            Call::AllReduce(op) => group.all_reduce(to, op, timeout),
            Call::Reduce(root, op) => group.reduce(to, root, op, timeout),
            Call::ReduceScatter(op) => group.reduce_scatter(to, input, op, timeout),
            Call::AllGather => group.all_gather(to, input, timeout),
            Call::Gather(root) => group.gather(to, input, root, timeout),
            Call::Scatter(root) => group.scatter(to, input, root, timeout),
            Call::AllToAll(outputs, inputs) => group.all_to_all(to, &outputs, input, &inputs, timeout),
            Call::Send(peer) => group.send(peer, input, timeout),
            Call::Recv(peer) => group.recv(peer, to, timeout),
            Call::SendRecv(next, last) => {
                let ((first, second), (early, late)) = (input.split_at(input.len() / 2), to.split_at_mut(to.len() / 2));
                group.send_recv(&[(next, first), (next, second)], &mut [(last, early), (last, late)], timeout)
            }
        }
        .map(|()| output)
    }

    fn call_on_gpu<T: Value>(&mut self, call: Call, output: Vec<T>, input: &[T]) -> Result<Vec<T>> {
        let (group, tools) = self.gpu.as_mut().unwrap();
        let guard = vec![0xa5u8; 16 + self.skew * size_of::<T>()];
        let place = |values: &[T]| {
            let memory = tools.stream.clone_htod(&[&guard[..], bytemuck::cast_slice(values), &guard].concat()).unwrap();
            // SAFETY: the memory is kept until the group has been synchronised.
            (
                unsafe { RawBuffer::new(tools.address(&memory) + guard.len() as u64, size_of_val(values)) }
                    .with_dtype(T::TYPE),
                memory,
            )
        };
        // SAFETY: the toolbox outlives the group.
        let (stream, (mut to, written), (from, read)) = (&unsafe { tools.raw_stream() }, place(&output), place(input));
        group.set_timeout(self.timeout);
        match call {
            Call::Barrier => group.barrier(stream),
            Call::Broadcast(root) => group.broadcast(stream, &mut to, root),
            Call::BroadcastInto(root) => group.broadcast_into(stream, &mut to, &from, root),
            Call::AllReduce(op) => group.all_reduce(stream, &mut to, op),
            Call::Reduce(root, op) => group.reduce(stream, &mut to, root, op),
            Call::ReduceScatter(op) => group.reduce_scatter(stream, &mut to, &from, op),
            Call::AllGather => group.all_gather(stream, &mut to, &from),
            Call::Gather(root) => group.gather(stream, &mut to, &from, root),
            Call::Scatter(root) => group.scatter(stream, &mut to, &from, root),
            Call::AllToAll(outputs, inputs) => group.all_to_all(stream, &mut to, &outputs, &from, &inputs),
            Call::Send(peer) => group.send(stream, peer, &from),
            Call::Recv(peer) => group.recv(stream, peer, &mut to),
            Call::SendRecv(next, last) => {
                let halves = |memory, len: usize| {
                    let half = |at: usize, len: usize| {
                        let address = tools.address(memory) + (guard.len() + at * size_of::<T>()) as u64;
                        // SAFETY: as above.
                        unsafe { RawBuffer::new(address, len * size_of::<T>()) }.with_dtype(T::TYPE)
                    };
                    (half(0, len / 2), half(len / 2, len - len / 2))
                };
                let ((first, second), (mut early, mut late)) =
                    (halves(&read, input.len()), halves(&written, output.len()));
                group.send_recv(
                    stream,
                    &[(next, &first), (next, &second)],
                    &mut [(last, &mut early), (last, &mut late)],
                )
            }
        }?;
        group.synchronize()?;
        let bytes = tools.stream.clone_dtoh(&written).unwrap();
        assert!(bytes.starts_with(&guard) && bytes.ends_with(&guard), "it wrote outside the output");
        Ok(bytemuck::pod_collect_to_vec(&bytes[guard.len()..bytes.len() - guard.len()]))
    }

    #[track_caller]
    pub fn expect<T: Value>(&mut self, call: Call, output: Vec<T>, input: &[T], expected: &[T]) {
        let what = format!("{call:?} of {} {} on rank {:?}", output.len(), T::TYPE, self.place());
        let found = self.call(call, output, input).unwrap_or_else(|error| panic!("{what}: {error}"));
        let wrong = found.iter().zip(expected).position(|(found, expected)| found != expected);
        assert!(
            found.len() == expected.len() && wrong.is_none(),
            "{what}: {:?}",
            wrong.map(|at| (at, found[at], expected[at]))
        );
    }
}

/// Runs `play` on every rank of a group of each size.
pub fn on_every_rank(sizes: &[usize], on_gpu: bool, play: impl Fn(&mut dyn FnMut() -> Rank)) {
    let scene = Scene::new();
    let role = scene.role(|place| {
        let (rank, size) = place.split_once('/').unwrap();
        // The same name each time, as a restarted job would have.
        play(&mut || Rank::join(&scene.name("g"), rank.parse().unwrap(), size.parse().unwrap(), on_gpu));
        machine::assert_only_own_gpu_is_open();
    });
    for &size in sizes {
        let ranks: Vec<_> = (0..size).map(|rank| role.start_at(rank, format!("{rank}/{size}"))).collect();
        ranks.into_iter().for_each(Peer::finish);
    }
}

/// Floats whose sum depends on the order.
pub fn floats(seed: usize, len: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    (0..len).map(|_| random.f32() * 200.0 - 100.0).collect()
}

pub fn sum_in_rank_order(size: usize, of: impl Fn(usize) -> Vec<f32>) -> Vec<f32> {
    (0..size).map(of).reduce(|sum, next| sum.iter().zip(next).map(|(a, b)| a + b).collect()).unwrap()
}

/// Every collective, with `len` elements a rank.
pub fn moves(group: &mut Rank, len: usize) {
    let ((rank, size), blank) = (group.place(), |len| vec![-1.0f32; len]);
    let (root, own) = (len % size, floats(rank, len));
    let (sum, all) = (
        sum_in_rank_order(size, |rank| floats(rank, len)),
        (0..size).flat_map(|rank| floats(rank, len)).collect::<Vec<_>>(),
    );
    group.expect(Call::AllReduce(Op::Sum), own.clone(), &[], &sum);
    group.expect(Call::Broadcast(root), own.clone(), &[], &floats(root, len));
    group.expect(Call::BroadcastInto(root), blank(len), if rank == root { &own } else { &[] }, &floats(root, len));
    group.expect(Call::Reduce(root, Op::Sum), own.clone(), &[], if rank == root { &sum } else { &own });
    group.expect(Call::AllGather, blank(size * len), &own, &all);
    let on_root = if rank == root { &all[..] } else { &[] };
    group.expect(Call::Gather(root), blank(on_root.len()), &own, on_root);
    group.expect(Call::Scatter(root), blank(len), on_root, &own);
    let part = |from: usize, to: usize, len| floats(8 * from + to, len);
    let parts: Vec<_> = (0..size).flat_map(|to| part(rank, to, len)).collect();
    group.expect(
        Call::ReduceScatter(Op::Sum),
        blank(len),
        &parts,
        &sum_in_rank_order(size, |from| part(from, rank, len)),
    );
    let count = |from: usize, to: usize| (from + 2 * to + 1) % 3 * len / 2;
    let (outputs, inputs): (Vec<_>, Vec<_>) = (0..size).map(|peer| (count(peer, rank), count(rank, peer))).unzip();
    let input: Vec<_> = (0..size).flat_map(|to| part(rank, to, inputs[to])).collect();
    let expected: Vec<_> = (0..size).flat_map(|from| part(from, rank, outputs[from])).collect();
    group.expect(Call::AllToAll(outputs, inputs), blank(expected.len()), &input, &expected);
}

/// A send needs no receive yet, and a collective may come between them.
pub fn sends(group: &mut Rank) {
    let (rank, size) = group.place();
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    group.expect(Call::Send(next), vec![], &floats(rank, 20_000), &[]);
    group.expect::<u8>(Call::Barrier, vec![], &[], &[]);
    group.expect(Call::Recv(previous), vec![0.0; 20_000], &[], &floats(previous, 20_000));
    group.expect::<u8>(Call::Barrier, vec![], &[], &[]);
}

fn operations_on<T: Value>(group: &mut Rank, len: usize) {
    let (rank, size) = group.place();
    let is_float = [DType::F64, DType::F32, DType::F16, DType::BF16].contains(&T::TYPE);
    let lowest = if T::of(-1.0) == T::of(0.0) { 0.0 } else { -2.0 };
    // Every sum and product of these is exact in every type that it does not wrap in.
    let value = |rank: usize, at: usize| [1.0, 2.0, 1.0, lowest, 1.0, 4.0, 1.0][(at + rank * (at / 7 + 1)) % 7];
    let bits = |combine: fn(i64, i64) -> i64| move |a: f64, b: f64| combine(a as i64, b as i64) as f64;
    let mut check = |op: Op, combine: &dyn Fn(f64, f64) -> f64| {
        let factor = |rank: usize| if matches!(op, Op::PreMulSum(_)) { (rank + 1) as f64 / 2.0 } else { 1.0 };
        let total = |at| (0..size).map(|rank| value(rank, at) * factor(rank)).reduce(combine).unwrap();
        let divisor = if op == Op::Average { size as f64 } else { 1.0 };
        let expected: Vec<_> = (0..len).map(|at| T::of(total(at) / divisor)).collect();
        group.expect(Call::AllReduce(op), (0..len).map(|at| T::of(value(rank, at))).collect(), &[], &expected);
    };
    check(Op::Sum, &|a, b| a + b);
    check(Op::Average, &|a, b| a + b);
    check(Op::Product, &|a, b| a * b);
    check(Op::Min, &f64::min);
    check(Op::Max, &f64::max);
    if is_float {
        return check(Op::PreMulSum((rank + 1) as f64 / 2.0), &|a, b| a + b);
    }
    check(Op::And, &bits(|a, b| a & b));
    check(Op::Or, &bits(|a, b| a | b));
    check(Op::Xor, &bits(|a, b| a ^ b));
}

/// Every operation on every type.
pub fn operations(group: &mut Rank, len: usize) {
    let floats = [operations_on::<f64>, operations_on::<f32>, operations_on::<f16>, operations_on::<bf16>];
    let signed = [operations_on::<i8>, operations_on::<i16>, operations_on::<i32>, operations_on::<i64>];
    let unsigned = [operations_on::<u8>, operations_on::<u16>, operations_on::<u32>, operations_on::<u64>];
    [floats, signed, unsigned].iter().flatten().for_each(|operations| operations(group, len));
}

/// It needs three ranks.
pub fn edges_of_the_numbers(group: &mut Rank) {
    let rank = group.place().0;
    // One at a time, each 1 would be rounded away.
    group.expect(Call::AllReduce(Op::Sum), vec![f16::of([2048.0, 1.0, 1.0][rank]); 9], &[], &[f16::of(2050.0); 9]);
    group.expect(Call::AllReduce(Op::Sum), vec![bf16::of([256.0, 1.0, 1.0][rank]); 9], &[], &[bf16::of(258.0); 9]);
    group.expect(Call::AllReduce(Op::Average), vec![100i8, -100], &[], &[100, -100]);
    group.expect(Call::AllReduce(Op::Max), vec![[1, u64::MAX, 2][rank]], &[], &[u64::MAX]);
    for op in [Op::Min, Op::Max] {
        let values = (0..3).map(|at| if at == rank { f32::NAN } else { 1.0 }).collect();
        assert!(group.call(Call::AllReduce(op), values, &[]).unwrap().iter().all(|value| value.is_nan()));
    }
}

/// It needs three ranks.
pub fn bad_arguments(group: &mut Rank) {
    let three = || vec![1i32; 3];
    fails!(group.call(Call::Broadcast(3), three(), &[]), Invalid, "broadcast: the root is 3");
    fails!(group.call(Call::AllReduce(Op::Xor), vec![1f32], &[]), Invalid, "f32 has no `xor`");
    fails!(group.call(Call::AllReduce(Op::PreMulSum(2.0)), three(), &[]), Invalid, "i32 has no `pre-multiplied sum`");
    fails!(group.call(Call::AllGather, vec![0; 4], &three()), Invalid, "4 elements do not divide among 3");
    fails!(group.call(Call::AllGather, vec![0; 6], &three()), Invalid, "3 elements in the input and 2 in the output");
    fails!(group.call(Call::AllToAll(vec![1; 3], vec![1; 2]), three(), &three()), Invalid, "2 counts");
    fails!(group.call(Call::AllToAll(vec![1; 3], vec![2; 3]), three(), &three()), Invalid, "do not add up");
    fails!(group.call(Call::Send(group.place().0), vec![], &three()), Invalid, "not another rank");
    group.expect(Call::AllReduce(Op::Sum), three(), &[], &[3; 3]);
}

/// It needs three ranks. Rank 1 is the odd one.
pub fn disagreements(join: &mut dyn FnMut() -> Rank) {
    let odd = [
        (Call::Broadcast(2), 100, "broadcast of 100 f32 with root 2"),
        (Call::AllReduce(Op::Max), 100, "all_reduce (max) of 100 f32"),
        (Call::AllReduce(Op::Sum), 3 << 20, "all_reduce (sum) of 3145728 f32"),
    ];
    for (call, len, text) in odd {
        let mut group = join();
        let (call, len) = if group.place().0 == 1 { (call, len) } else { (Call::AllReduce(Op::Sum), 100) };
        fails!(
            group.call(call, vec![0f32; len], &[]),
            Disagreement,
            format!("rank 1 called {text}"),
            "all_reduce (sum) of 100 f32"
        );
        fails!(group.call::<u8>(Call::Barrier, vec![], &[]), Disagreement);
    }
}

/// It needs three ranks. Rank 1 is late, and then learns why the group is over.
pub fn a_late_rank(join: &mut dyn FnMut() -> Rank) {
    let (mut side, mut group) = (join(), join());
    let is_late = group.place().0 == 1;
    if is_late {
        side.host.barrier(LONG).unwrap();
    }
    group.timeout = Duration::from_millis(300);
    let outcome = group.call(Call::AllReduce(Op::Sum), vec![1f32; 3 << 20], &[]);
    // Its first call may find all that it needs.
    let outcome = outcome.and_then(|_| if is_late { group.call::<u8>(Call::Barrier, vec![], &[]) } else { Ok(vec![]) });
    fails!(outcome, TimedOut, "waiting for rank 1");
    if !is_late {
        side.host.barrier(LONG).unwrap();
    }
}

/// The last rank is killed in a long collective, or while rank 0 waits for it and for others that never come.
pub fn a_killed_rank_is_named(size: usize, on_gpu: bool) {
    let scene = Scene::new();
    let role = scene.role(|part| {
        let (rank, is_busy) = (part[..1].parse().unwrap(), part.ends_with("true"));
        let mut group = Rank::join(&scene.name("g"), rank, size, on_gpu);
        machine::assert_only_own_gpu_is_open();
        say("joined");
        if !is_busy && rank > 0 {
            pause();
        }
        let failed = std::iter::repeat_with(|| group.call(Call::AllReduce(Op::Max), vec![1f32; 1 << 20], &[]))
            .find(Result::is_err);
        fails!(failed.unwrap(), PeerDied, format!("rank {} died", size - 1));
    });
    for is_busy in [true, false] {
        let mut ranks: Vec<_> = (0..size).map(|rank| role.start_at(rank, format!("{rank} {is_busy}"))).collect();
        ranks.iter_mut().for_each(|rank| _ = rank.hear());
        std::thread::sleep(SHORT);
        ranks.pop().unwrap().kill();
        ranks.into_iter().for_each(Peer::finish);
    }
}

/// The descriptors of every kind that this process has open.
pub fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}
