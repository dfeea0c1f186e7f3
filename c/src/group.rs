//! Ranks and collectives.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::time::Duration;

use warpring::bindings::{Collective, DynamicGroup, Kind, RmsNorm, Span};
use warpring::{DType, Gpu, Op, RawStream};

use crate::arguments::{cleared, handle, required, seconds, span, text};
use crate::dtype::{dtype_from, warpring_dtype};
use crate::pool::warpring_pool;
use crate::status::{Result, free, guard, invalid, warpring_status};

/// One rank of a group of up to 8, on the CPU or on a GPU. All make the same collectives in the same order.
///
/// Counts are in elements. A group on the CPU ignores `stream`. On a GPU each call is enqueued on it, on the
/// terms of warpring_stream_send. An output may be its input, or this rank's own part of it.
pub struct warpring_group {
    pub(crate) group: DynamicGroup,
    pub(crate) timeout: Duration,
}

/// How a reduction combines values.
pub type warpring_op = u32;

pub const WARPRING_SUM: warpring_op = 0;
/// Each rank first multiplies its values by its `factor`, which the other operations ignore.
pub const WARPRING_PRE_MUL_SUM: warpring_op = 1;
pub const WARPRING_AVERAGE: warpring_op = 2;
pub const WARPRING_PRODUCT: warpring_op = 3;
pub const WARPRING_MIN: warpring_op = 4;
pub const WARPRING_MAX: warpring_op = 5;
pub const WARPRING_AND: warpring_op = 6;
pub const WARPRING_OR: warpring_op = 7;
pub const WARPRING_XOR: warpring_op = 8;

/// A collective whose buffers each hold `count` elements, once or for each rank.
struct Even {
    kind: Kind,
    count: usize,
    dtype: warpring_dtype,
    op: (warpring_op, f64),
    root: u32,
}

impl Even {
    fn of(kind: Kind, count: usize, dtype: warpring_dtype) -> Self {
        Self { kind, count, dtype, op: (WARPRING_SUM, 1.0), root: 0 }
    }

    /// # Safety
    /// The buffers must be as the call's comment says.
    unsafe fn run(
        self,
        group: Option<&mut warpring_group>,
        output: *mut c_void,
        input: *const c_void,
        stream: *mut c_void,
    ) -> warpring_status {
        guard(|| {
            let (group, dtype, root) =
                (required(group, "group")?, dtype_from(self.dtype)?.unwrap_or(DType::U8), self.root as usize);
            let (rank, size) = (group.group.rank(), group.group.size());
            let on_root = |parts| if rank == root { parts } else { 0 };
            let (outputs, inputs) = match self.kind {
                Kind::Broadcast => (1, on_root(1)),
                Kind::Reduce => (on_root(1), 1),
                Kind::ReduceScatter => (1, size),
                Kind::AllGather => (size, 1),
                Kind::Gather => (on_root(size), 1),
                Kind::Scatter => (1, on_root(size)),
                _ => (1, 1),
            };
            let outputs = [elements(output, self.count.saturating_mul(outputs), dtype, "output")?];
            let inputs = [elements(input, self.count.saturating_mul(inputs), dtype, "input")?];
            let op = op_from(self.op, self.dtype, self.kind)?;
            // SAFETY: the caller's promise.
            unsafe {
                group.run(&Collective { kind: self.kind, dtype, op, root, inputs: &inputs, outputs: &outputs }, stream)
            }
        })
    }
}

fn op_from((code, factor): (warpring_op, f64), dtype: warpring_dtype, kind: Kind) -> Result<Op> {
    use Op::*;
    if dtype == 0 && matches!(kind, Kind::AllReduce | Kind::Reduce | Kind::ReduceScatter) {
        return Err(invalid("a reduction needs a dtype"));
    }
    Ok(match code {
        WARPRING_SUM => Sum,
        WARPRING_PRE_MUL_SUM => PreMulSum(factor),
        WARPRING_AVERAGE => Average,
        WARPRING_PRODUCT => Product,
        WARPRING_MIN => Min,
        WARPRING_MAX => Max,
        WARPRING_AND => And,
        WARPRING_OR => Or,
        WARPRING_XOR => Xor,
        _ => return Err(invalid(format!("{code} is not an operation"))),
    })
}

fn elements(start: *const c_void, count: usize, dtype: DType, what: &str) -> Result<Span> {
    let len = count.saturating_mul(dtype.size());
    Ok(Span { address: span(start, len, what)? as u64, len })
}

impl warpring_group {
    /// # Safety
    /// The spans must be memory of the group's kind, and `stream` a stream of its GPU.
    unsafe fn run(&mut self, collective: &Collective, stream: *mut c_void) -> Result {
        // SAFETY: the caller's promise.
        let stream = unsafe { RawStream::new(stream) };
        // SAFETY: the caller's promise.
        Ok(unsafe { self.group.run(collective, &stream, self.timeout) }?)
    }
}

/// Waits until all `size` ranks have joined under `name`. `timeout` also bounds each of the group's waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_group_join(
    name: *const c_char,
    rank: u32,
    size: u32,
    timeout: f64,
    group: Option<&mut MaybeUninit<*mut warpring_group>>,
) -> warpring_status {
    guard(|| {
        let (group, rank, size, timeout) = (cleared(group, "group")?, rank as usize, size as usize, seconds(timeout)?);
        // SAFETY: the caller passes a C string or null.
        let name = unsafe { text(name, "name") }?;
        *group = handle(warpring_group { group: DynamicGroup::join(name, rank, size, timeout)?, timeout });
        Ok(())
    })
}

/// Makes a group of the same ranks for CUDA streams, this one on the GPU with this ordinal. It is a collective.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_group_for_streams(
    group: Option<&mut warpring_group>,
    gpu: u32,
    on_gpu: Option<&mut MaybeUninit<*mut warpring_group>>,
) -> warpring_status {
    guard(|| {
        let (on_gpu, host) = (cleared(on_gpu, "on_gpu")?, required(group, "group")?);
        let group = host.group.for_streams(Gpu::new(gpu as usize)?, host.timeout)?;
        *on_gpu = handle(warpring_group { group, ..*host });
        Ok(())
    })
}

/// How long one wait for another rank may last, from now on.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_group_set_timeout(group: Option<&mut warpring_group>, timeout: f64) -> warpring_status {
    guard(|| {
        let group = required(group, "group")?;
        group.timeout = seconds(timeout)?;
        Ok(())
    })
}

/// Sends `length` bytes to one rank, apart from the collectives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_group_send(
    group: Option<&mut warpring_group>,
    data: *const c_void,
    length: usize,
    to: u32,
    stream: *mut c_void,
) -> warpring_status {
    guard(|| {
        let (warpring_group { group, timeout }, bytes) =
            (required(group, "group")?, elements(data, length, DType::U8, "data")?);
        // SAFETY: the caller keeps the terms of `warpring_stream_send`.
        let stream = unsafe { RawStream::new(stream) };
        // SAFETY: the caller passes that many bytes.
        Ok(unsafe { group.send(to as usize, bytes, &stream, *timeout) }?)
    })
}

/// Receives that rank's next send, which must be `length` bytes long.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_group_recv(
    group: Option<&mut warpring_group>,
    buffer: *mut c_void,
    length: usize,
    from: u32,
    stream: *mut c_void,
) -> warpring_status {
    guard(|| {
        let (warpring_group { group, timeout }, bytes) =
            (required(group, "group")?, elements(buffer, length, DType::U8, "buffer")?);
        // SAFETY: the caller keeps the terms of `warpring_stream_send`.
        let stream = unsafe { RawStream::new(stream) };
        // SAFETY: the caller passes that many bytes.
        Ok(unsafe { group.recv(from as usize, bytes, &stream, *timeout) }?)
    })
}

/// Waits, or holds the stream, until every rank has come this far.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_barrier(group: Option<&mut warpring_group>, stream: *mut c_void) -> warpring_status {
    // SAFETY: it has no buffers.
    unsafe { Even::of(Kind::Barrier, 0, 0).run(group, std::ptr::null_mut(), std::ptr::null(), stream) }
}

/// Gives every rank the root's `count` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_broadcast(
    group: Option<&mut warpring_group>,
    buffer: *mut c_void,
    count: usize,
    dtype: warpring_dtype,
    root: u32,
    stream: *mut c_void,
) -> warpring_status {
    // SAFETY: the comment above asks it of the caller.
    unsafe { Even { root, ..Even::of(Kind::Broadcast, count, dtype) }.run(group, buffer, buffer, stream) }
}

/// Gives every rank the reduction of the inputs' `count` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_all_reduce(
    group: Option<&mut warpring_group>,
    output: *mut c_void,
    input: *const c_void,
    count: usize,
    dtype: warpring_dtype,
    op: warpring_op,
    factor: f64,
    stream: *mut c_void,
) -> warpring_status {
    // SAFETY: the comment above asks it of the caller.
    unsafe { Even { op: (op, factor), ..Even::of(Kind::AllReduce, count, dtype) }.run(group, output, input, stream) }
}

/// Adds the sum of every rank's input to `residual`, and writes the RMSNorm of each row of that to `output`:
/// residual / sqrt(mean(residual^2) + eps) * weight. Those three hold `rows` rows of `width` elements, and `weight`
/// holds one. The dtype is bf16, f16 or f32. The output may be exactly the input, and nothing else may overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_all_reduce_rms_norm(
    group: Option<&mut warpring_group>,
    output: *mut c_void,
    input: *const c_void,
    residual: *mut c_void,
    weight: *const c_void,
    rows: usize,
    width: usize,
    dtype: warpring_dtype,
    eps: f32,
    stream: *mut c_void,
) -> warpring_status {
    guard(|| {
        let (warpring_group { group, timeout }, count) = (required(group, "group")?, rows.saturating_mul(width));
        let dtype = dtype_from(dtype)?.ok_or_else(|| invalid("a reduction needs a dtype"))?;
        let norm = RmsNorm {
            dtype,
            output: elements(output, count, dtype, "output")?,
            input: elements(input, count, dtype, "input")?,
            residual: elements(residual, count, dtype, "residual")?,
            weight: elements(weight, width, dtype, "weight")?,
            eps,
        };
        // SAFETY: the caller keeps the terms of `warpring_stream_send`.
        let stream = unsafe { RawStream::new(stream) };
        // SAFETY: the comment above asks it of the caller.
        Ok(unsafe { group.run_rms_norm(&norm, &stream, *timeout) }?)
    })
}

/// Gives the root the reduction of the inputs' `count` elements. Other ranks' outputs may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_reduce(
    group: Option<&mut warpring_group>,
    output: *mut c_void,
    input: *const c_void,
    count: usize,
    dtype: warpring_dtype,
    op: warpring_op,
    factor: f64,
    root: u32,
    stream: *mut c_void,
) -> warpring_status {
    // SAFETY: the comment above asks it of the caller.
    unsafe { Even { op: (op, factor), root, ..Even::of(Kind::Reduce, count, dtype) }.run(group, output, input, stream) }
}

/// Gives rank r the reduction of part r of the inputs, which hold `count` elements for each rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_reduce_scatter(
    group: Option<&mut warpring_group>,
    output: *mut c_void,
    input: *const c_void,
    count: usize,
    dtype: warpring_dtype,
    op: warpring_op,
    factor: f64,
    stream: *mut c_void,
) -> warpring_status {
    // SAFETY: the comment above asks it of the caller.
    unsafe {
        Even { op: (op, factor), ..Even::of(Kind::ReduceScatter, count, dtype) }.run(group, output, input, stream)
    }
}

/// Gives every rank each input's `count` elements, in rank order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_all_gather(
    group: Option<&mut warpring_group>,
    output: *mut c_void,
    input: *const c_void,
    count: usize,
    dtype: warpring_dtype,
    stream: *mut c_void,
) -> warpring_status {
    // SAFETY: the comment above asks it of the caller.
    unsafe { Even::of(Kind::AllGather, count, dtype).run(group, output, input, stream) }
}

/// Gives the root each input's `count` elements, in rank order. Other ranks' outputs may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_gather(
    group: Option<&mut warpring_group>,
    output: *mut c_void,
    input: *const c_void,
    count: usize,
    dtype: warpring_dtype,
    root: u32,
    stream: *mut c_void,
) -> warpring_status {
    // SAFETY: the comment above asks it of the caller.
    unsafe { Even { root, ..Even::of(Kind::Gather, count, dtype) }.run(group, output, input, stream) }
}

/// Gives rank r part r of the root's input, `count` elements. Other ranks' inputs may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_scatter(
    group: Option<&mut warpring_group>,
    output: *mut c_void,
    input: *const c_void,
    count: usize,
    dtype: warpring_dtype,
    root: u32,
    stream: *mut c_void,
) -> warpring_status {
    // SAFETY: the comment above asks it of the caller.
    unsafe { Even { root, ..Even::of(Kind::Scatter, count, dtype) }.run(group, output, input, stream) }
}

/// Sends part r of the input to rank r, and puts what rank r sends in part r of the output. Each array of counts has
/// one for each rank, and the two buffers must not overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_all_to_all(
    group: Option<&mut warpring_group>,
    output: *mut c_void,
    output_counts: *const usize,
    input: *const c_void,
    input_counts: *const usize,
    dtype: warpring_dtype,
    stream: *mut c_void,
) -> warpring_status {
    guard(|| {
        let (group, dtype) = (required(group, "group")?, dtype_from(dtype)?.unwrap_or(DType::U8));
        let size = group.group.size();
        let parts = |start, counts: *const usize, what: &str| -> Result<_> {
            span(counts.cast(), size, &format!("{what}_counts"))?;
            // SAFETY: it is not null, so it has a count for each rank.
            let counts = unsafe { std::slice::from_raw_parts(counts, size) };
            let total = counts.iter().fold(0, |total: usize, &count| total.saturating_add(count));
            Ok(elements(start, total, dtype, what)?.split(counts, size, dtype)?)
        };
        let (outputs, inputs) =
            (&parts(output.cast_const(), output_counts, "output")?, &parts(input, input_counts, "input")?);
        // SAFETY: the comment above asks it of the caller.
        unsafe { group.run(&Collective { kind: Kind::AllToAll, dtype, op: Op::Sum, root: 0, inputs, outputs }, stream) }
    })
}

/// Waits for everything that a group on a GPU has enqueued, and reports its first failure.
///
/// A collective or a receive that fails holds its stream, so that no later work can use its output. The stream goes on
/// once a call on the group has returned the error, or the group is freed. If neither happens within the call's
/// timeout, or 10 s if that is longer, the process ends and prints the cause. So wait here, and not in
/// cudaStreamSynchronize.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_group_synchronize(group: Option<&mut warpring_group>) -> warpring_status {
    guard(|| Ok(required(group, "group")?.group.synchronize()?))
}

/// Makes a collective or a receive that fails hold its stream, even under WARPRING_ON_FAILURE=fill.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_group_hold_on_failure(group: Option<&mut warpring_group>) -> warpring_status {
    guard(|| Ok(required(group, "group")?.group.hold_on_failure()?))
}

/// Lets a large all-reduce in place work in the ranks' own buffers, when all of them lie in the memory that their pools
/// have now. Every rank calls it, with a pool on its own GPU. Call it again after a pool has grown.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_group_register(
    group: Option<&mut warpring_group>,
    pool: Option<&mut warpring_pool>,
) -> warpring_status {
    guard(|| {
        let group = required(group, "group")?;
        Ok(group.group.register(&required(pool, "pool")?.0, group.timeout)?)
    })
}

/// Leaves the group, and fails the work that it still has queued. The handle may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_group_free(group: Option<Box<warpring_group>>) {
    free(group);
}
