//! From the Python arguments of `all_reduce_rms_norm` to its spans and its new array.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use warpring::RawStream;
use warpring::bindings::{ElementType, RmsNorm};

use crate::collective::{operand, span_of};
use crate::errors::{Outcome, invalid};
use crate::values::{Access, Array, Streams, blank, finished, mark_overwritten};

/// Gives `work` the call and its stream, keeps the arrays until it has run, and returns an output like `x`.
pub fn run<'py>(
    [x, residual, weight]: [&Bound<'py, PyAny>; 3],
    eps: f32,
    streams: &Streams,
    work: impl FnOnce(&RmsNorm, &RawStream) -> Outcome,
) -> Outcome<Bound<'py, PyAny>> {
    let (py, x) = (x.py(), operand(x, Access::Read, streams)?);
    let (residual, weight) = (operand(residual, Access::Update, streams)?, operand(weight, Access::Read, streams)?);
    let dtype = match [&x, &residual, &weight].map(|array| &array.leaf().element) {
        [first @ ElementType::Known(dtype), second, third] if first == second && first == third => *dtype,
        elements => {
            let [x, residual, weight] = elements.map(|element| element.name().unwrap_or("plain bytes"));
            let rule = "x, residual and weight must have one dtype of bf16, f16 and f32";
            let found = format!("these have {x}, {residual} and {weight}");
            return Err(PyTypeError::new_err(format!("all_reduce_rms_norm: {rule}, and {found}")).into());
        }
    };
    check_shapes(&x, &residual, &weight)?;
    let arrays = [blank(py, x.leaf(), streams)?, x, residual, weight];
    let [output, input, residual, weight] = arrays.each_ref().map(span_of);
    streams.run(py, &arrays, |stream| work(&RmsNorm { dtype, output, input, residual, weight, eps }, stream))?;
    mark_overwritten(py, &arrays)?;
    Ok(finished(arrays[1].leaf(), &arrays[0].value)?)
}

/// What the spans cannot show: the shapes, and that a strided array begins where another does.
fn check_shapes(x: &Array, residual: &Array, weight: &Array) -> Outcome {
    let [rows, others, row] = [x, residual, weight].map(|array| &array.leaf().shape[..]);
    if rows != others || row.len() != 1 || !rows.ends_with(row) {
        return Err(invalid(format!(
            "all_reduce_rms_norm: x and residual must have one shape, and weight must be one row of it; \
             these are {rows:?}, {others:?} and {row:?}"
        )));
    }
    if x.shares_start_with(residual) || x.shares_start_with(weight) || residual.shares_start_with(weight) {
        return Err(invalid("all_reduce_rms_norm: x, residual and weight must not overlap"));
    }
    Ok(())
}
