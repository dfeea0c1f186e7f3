//! A group's collectives. Its pairs' own channels go to Python as ordinary ends.

use std::time::Duration;

use pyo3::ffi;
use pyo3::prelude::*;
use warpring::bindings::{Collective, DynamicGroup, Kind, Member, Span, dtype_from_code};
use warpring::{DType, Gpu, Op};

use crate::arguments::{Export, Place, Timeout, stream_of};
use crate::errors::{Outcome, invalid};
use crate::guarded::{Guarded, waiting, within};
use crate::meeting::{Ends, ends_of};
use crate::receiver::describe;

fn op_of(name: &str, scale: Option<f64>) -> Outcome<Op> {
    Ok(match (name, scale) {
        ("sum", Some(factor)) => Op::PreMulSum(factor),
        (_, Some(_)) => return Err(invalid(format!("only a sum takes a scale, and this is '{name}'"))),
        ("sum", _) => Op::Sum,
        ("avg", _) => Op::Average,
        ("product", _) => Op::Product,
        ("min", _) => Op::Min,
        ("max", _) => Op::Max,
        ("and", _) => Op::And,
        ("or", _) => Op::Or,
        ("xor", _) => Op::Xor,
        _ => return Err(invalid(format!("op must be sum, avg, product, min, max, and, or or xor, not '{name}'"))),
    })
}

/// Of a contiguous buffer, for a caller that holds a view of it.
#[pyfunction]
pub fn address_of(buffer: &Bound<PyAny>, is_written: bool) -> PyResult<usize> {
    Ok(Export::new(buffer, if is_written { ffi::PyBUF_WRITABLE } else { ffi::PyBUF_SIMPLE })?.0.buf as usize)
}

#[pyclass(frozen, module = "warpring._native")]
pub struct Links(pub Guarded<DynamicGroup>);

#[pymethods]
impl Links {
    /// `gpu` is -1 for the CPU. Errors give a rank's entry in `global_ranks` too, if it has one.
    #[staticmethod]
    fn join(
        py: Python,
        name: &str,
        place: (usize, usize),
        global_ranks: Vec<usize>,
        gpu: i32,
        with_channels: bool,
        timeout: Timeout,
    ) -> Outcome<(Self, Vec<Option<Ends>>)> {
        waiting(py, &false.into(), || {
            let member = Member::new(name, place.0, place.1)?.with_global_ranks(global_ranks);
            // A rank that never starts cannot be seen to die.
            let (place, timeout) = (Place::new(Some(gpu))?, timeout.on_gpu());
            let gpu = usize::try_from(gpu).ok().map(Gpu::new).transpose()?;
            let (group, channels) = DynamicGroup::join_paced(member, gpu, with_channels, timeout)?;
            let ends = channels.into_iter().map(|channel| channel.map(|channel| ends_of(channel, place)).transpose());
            Ok((Self(Guarded::abandoned_by(group, DynamicGroup::abort)), ends.collect::<Outcome<_>>()?))
        })
    }

    fn run(
        &self,
        py: Python,
        call: (usize, u8, pyo3::pybacked::PyBackedStr, Option<f64>, usize),
        inputs: Vec<(u64, usize)>,
        outputs: Vec<(u64, usize)>,
        stream: usize,
        timeout: Timeout,
    ) -> Outcome {
        let (kind, dtype, op, scale, root) = call;
        let (kind, dtype, op) = (Kind::ALL[kind].0, dtype_from_code(dtype).unwrap_or(DType::U8), op_of(&op, scale)?);
        let [inputs, outputs] = [inputs, outputs]
            .map(|spans| spans.into_iter().map(|(address, len)| Span { address, len }).collect::<Vec<_>>());
        let collective = Collective { kind, dtype, op, root, inputs: &inputs, outputs: &outputs };
        self.0.run(py, timeout.on_cpu(), |group| {
            let timeout = if group.is_on_gpu() { timeout.on_gpu() } else { timeout.on_cpu() };
            // SAFETY: the caller holds the spans' owners, and on a GPU keeps them in stream order.
            Ok(unsafe { group.run(&collective, &stream_of(stream), timeout) }?)
        })
    }

    fn wait_mode(&self, py: Python) -> Outcome<Option<(String, &'static str)>> {
        self.0.run(py, Duration::MAX, |group| Ok(group.wait_mode().map(describe)))
    }

    fn check(&self, py: Python) -> Outcome {
        self.0.run(py, Duration::MAX, |group| Ok(group.check()?))
    }

    fn synchronize(&self, py: Python, timeout: Timeout) -> Outcome {
        self.0.run(py, timeout.on_cpu(), |group| drain(group, timeout).and_then(|()| Ok(group.check()?)))
    }

    fn close(&self, py: Python, timeout: Timeout) -> Outcome {
        self.0.close(py, |mut group| drain(&mut group, timeout).inspect_err(|_| group.abort()))
    }

    fn abort(&self, py: Python) -> Outcome {
        self.0.close(py, |group| {
            group.abort();
            Ok(())
        })
    }
}

fn drain(group: &mut DynamicGroup, timeout: Timeout) -> Outcome {
    within(timeout.on_cpu(), "queued collectives", || group.synchronize())
}
