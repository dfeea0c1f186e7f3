//! A group's collectives. Its pairs' own channels go to Python as ordinary ends.

use std::time::Duration;

use pyo3::ffi;
use pyo3::prelude::*;
use warpring::bindings::{Collective, DeviceLinks, HostLinks, Kind, Span, dtype_from_code};
use warpring::{DType, Gpu, Op};

use crate::arguments::{Export, Place, Timeout, stream_of};
use crate::errors::{Outcome, invalid};
use crate::guarded::{Guarded, waiting, within};
use crate::meeting::{Ends, ends_of};
use crate::receiver::describe;

enum Driven {
    Cpu(HostLinks),
    Stream(Box<DeviceLinks>),
}

impl Driven {
    fn synchronize(&self, timeout: Timeout) -> Outcome {
        match self {
            Self::Cpu(links) => Ok(links.check()?),
            Self::Stream(links) => within(timeout.on_cpu(), "queued collectives", || links.synchronize()),
        }
    }

    fn abort(mut self) {
        match &mut self {
            Self::Cpu(links) => links.abort(),
            Self::Stream(links) => links.abort(),
        }
    }
}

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
pub struct Links(Guarded<Driven>);

#[pymethods]
impl Links {
    /// `gpu` is -1 for the CPU.
    #[staticmethod]
    fn join(
        py: Python,
        name: &str,
        rank: usize,
        size: usize,
        gpu: i32,
        timeout: Timeout,
    ) -> Outcome<(Self, Vec<Option<Ends>>)> {
        waiting(py, &false.into(), || {
            // A rank that never starts cannot be seen to die.
            let (place, timeout) = (Place::new(Some(gpu))?, timeout.on_gpu());
            let (mut host, channels) = HostLinks::join(name, rank, size, timeout)?;
            let (driven, channels) = match usize::try_from(gpu) {
                Ok(ordinal) => DeviceLinks::join(&mut host, Gpu::new(ordinal)?, timeout)
                    .map(|(links, channels)| (Driven::Stream(links.into()), channels))?,
                Err(_) => (Driven::Cpu(host), channels),
            };
            let ends = channels.into_iter().map(|channel| channel.map(|channel| ends_of(channel, place)).transpose());
            Ok((Self(Guarded::abandoned_by(driven, Driven::abort)), ends.collect::<Outcome<_>>()?))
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
        self.0.run(py, timeout.on_cpu(), |driven| {
            Ok(match driven {
                // SAFETY: the caller holds the spans' owners.
                Driven::Cpu(links) => unsafe { links.run(&collective, timeout.on_cpu()) },
                Driven::Stream(links) => {
                    links.set_timeout(timeout.on_gpu());
                    // SAFETY: as above, and it keeps them in stream order.
                    unsafe { links.run(&stream_of(stream), &collective) }
                }
            }?)
        })
    }

    fn wait_mode(&self, py: Python) -> Outcome<Option<(String, &'static str)>> {
        self.0.run(py, Duration::MAX, |driven| match driven {
            Driven::Cpu(_) => Ok(None),
            Driven::Stream(links) => Ok(Some(describe(links.wait_mode()))),
        })
    }

    fn check(&self, py: Python) -> Outcome {
        self.0.run(py, Duration::MAX, |driven| match driven {
            Driven::Cpu(links) => Ok(links.check()?),
            Driven::Stream(links) => Ok(links.check()?),
        })
    }

    fn synchronize(&self, py: Python, timeout: Timeout) -> Outcome {
        self.0.run(py, timeout.on_cpu(), |driven| driven.synchronize(timeout))
    }

    fn close(&self, py: Python, timeout: Timeout) -> Outcome {
        self.0.close(py, |driven| match driven {
            Driven::Cpu(_) => Ok(()),
            Driven::Stream(_) => driven.synchronize(timeout).inspect_err(|_| driven.abort()),
        })
    }

    fn abort(&self, py: Python) -> Outcome {
        self.0.close(py, |driven| {
            driven.abort();
            Ok(())
        })
    }
}
