//! A group's collectives.

use std::ffi::c_void;

use warpring::bindings::{Collective, Kind, Member, RmsNorm, Task};
use warpring::{DType, Op, RawBuffer, RawStream};

use crate::arguments::{elements, required, span};
use crate::dtype::{dtype_from, warpring_dtype};
use crate::group::warpring_group;
use crate::status::{Result, guard, invalid, warpring_status};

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
/// As WARPRING_PRE_MUL_SUM, with the factor in GPU memory that warpring_group_set_factor has named.
pub const WARPRING_PRE_MUL_SUM_BY: warpring_op = 9;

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
            let &Member { rank, size, .. } = group.group.member();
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
            let op = op_from(self.op, group.factor, self.dtype, self.kind)?;
            // SAFETY: the caller's promise.
            unsafe {
                group.run(
                    Task::Collective(Collective {
                        kind: self.kind,
                        dtype,
                        op,
                        root,
                        inputs: &inputs,
                        outputs: &outputs,
                    }),
                    stream,
                )
            }
        })
    }
}

fn op_from(
    (code, factor): (warpring_op, f64),
    on_gpu: Option<RawBuffer>,
    dtype: warpring_dtype,
    kind: Kind,
) -> Result<Op> {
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
        WARPRING_PRE_MUL_SUM_BY => PreMulSumBy(on_gpu.ok_or_else(|| invalid("the group has no factor yet"))?),
        _ => return Err(invalid(format!("{code} is not an operation"))),
    })
}

impl warpring_group {
    /// # Safety
    /// The spans must be memory of the group's kind, and `stream` a stream of its GPU.
    unsafe fn run(&mut self, task: Task, stream: *mut c_void) -> Result {
        // SAFETY: the caller's promise.
        let stream = unsafe { RawStream::short_lived(stream) };
        // SAFETY: the caller's promise.
        Ok(unsafe { self.group.submit(&[task], &stream, self.timeout) }?)
    }
}

/// Names one float in GPU memory for the group's later calls with WARPRING_PRE_MUL_SUM_BY. Each reads it when it runs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_group_set_factor(
    group: Option<&mut warpring_group>,
    factor: *const c_void,
    dtype: warpring_dtype,
) -> warpring_status {
    guard(|| {
        let (group, dtype) =
            (required(group, "group")?, dtype_from(dtype)?.ok_or_else(|| invalid("a factor needs a dtype"))?);
        let span = elements(factor, 1, dtype, "factor")?;
        // SAFETY: the caller keeps it as it does a call's input.
        group.factor = Some(unsafe { RawBuffer::new(span.address, span.len) }.with_dtype(dtype));
        Ok(())
    })
}

/// Limits the thread blocks that this rank's later collectives have on the GPU at once. Zero lifts the limit.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_group_set_max_blocks(group: Option<&mut warpring_group>, blocks: u32) -> warpring_status {
    guard(|| Ok(required(group, "group")?.group.set_max_blocks((blocks > 0).then_some(blocks))?))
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

/// The same, but leaves the root's input as it is. Other ranks' inputs may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_broadcast_into(
    group: Option<&mut warpring_group>,
    output: *mut c_void,
    input: *const c_void,
    count: usize,
    dtype: warpring_dtype,
    root: u32,
    stream: *mut c_void,
) -> warpring_status {
    // SAFETY: the comment above asks it of the caller.
    unsafe { Even { root, ..Even::of(Kind::Broadcast, count, dtype) }.run(group, output, input, stream) }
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
        let (group, count) = (required(group, "group")?, rows.saturating_mul(width));
        let dtype = dtype_from(dtype)?.ok_or_else(|| invalid("a reduction needs a dtype"))?;
        let norm = RmsNorm {
            dtype,
            output: elements(output, count, dtype, "output")?,
            input: elements(input, count, dtype, "input")?,
            residual: elements(residual, count, dtype, "residual")?,
            weight: elements(weight, width, dtype, "weight")?,
            eps,
        };
        // SAFETY: the comment above asks it of the caller.
        unsafe { group.run(Task::RmsNorm(norm), stream) }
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
        let size = group.group.member().size;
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
        unsafe {
            group.run(
                Task::Collective(Collective { kind: Kind::AllToAll, dtype, op: Op::Sum, root: 0, inputs, outputs }),
                stream,
            )
        }
    })
}
