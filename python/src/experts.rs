//! From the arguments of a `TokenSwitch`'s call to its spans. The package has checked their shapes.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use warpring::bindings::{self, ElementType, ExpertSide, ExpertStep, Experts, Span};
use warpring::{DType, RawStream, Switch};

use crate::collective::{operand, span_of};
use crate::errors::Outcome;
use crate::values::{Access, Streams};

/// The experts, a row's picks, the most rows, and the alignment, which is 0 for the flat layout.
pub type Sizes = (usize, usize, usize, usize);
/// Whether it is a combine, whether it zeroes unused rows, and whether all that it writes was made for it.
pub type How = (Sizes, bool, bool, bool);
/// The rows, their scales, their weights and their picks.
pub type Side<'py> = [Option<Bound<'py, PyAny>>; 4];

fn switch_of((experts, picks, most_rows, alignment): Sizes) -> Switch {
    match alignment {
        0 => Switch::flat(experts, picks, most_rows),
        _ => Switch::expert_major(experts, picks, most_rows, alignment),
    }
}

#[pyfunction]
pub fn routing_layout(sizes: Sizes, ranks: usize) -> Outcome<(usize, usize, usize)> {
    Ok(bindings::routing_layout(&switch_of(sizes), ranks)?)
}

/// Gives `work` the call and its stream, and keeps the arrays until it has run. It routes if its own side has picks.
pub fn run<'py>(
    (sizes, is_combine, clears, is_new): How,
    table: &Bound<'py, PyAny>,
    [own, placed]: [Side<'py>; 2],
    streams: &Streams,
    work: impl FnOnce(&Experts, &RawStream) -> Outcome,
) -> Outcome {
    let step = match (&own[0], &own[3]) {
        _ if is_combine => ExpertStep::Combine,
        (None, _) => ExpertStep::Route,
        (_, None) => ExpertStep::Dispatch,
        _ => ExpertStep::RouteAndDispatch,
    };
    let written = if is_new { Access::New } else { Access::Write };
    let access = |is_written| if is_written { written } else { Access::Read };
    let mut arrays = vec![operand(table, access(own[3].is_some()), streams)?];
    let mut call =
        Experts { clears, has_weights: own[2].is_some(), ..Experts::new(switch_of(sizes), step, span_of(&arrays[0])) };
    for (is_own, values) in [(true, &own), (false, &placed)] {
        let (mut spans, mut count) = ([Span::default(); 4], 0);
        for (at, value) in values.iter().enumerate().rev().filter_map(|(at, value)| Some((at, value.as_ref()?))) {
            let array = operand(value, access(is_own == is_combine), streams)?;
            let (shape, element) = (&array.leaf().shape, &array.leaf().element);
            let known = || -> PyResult<DType> {
                let ElementType::Known(dtype) = element else {
                    let name = element.name().unwrap_or("plain bytes");
                    return Err(PyTypeError::new_err(format!("rows and scales cannot be {name}; view them as uint8")));
                };
                Ok(*dtype)
            };
            let width = shape.iter().skip(1).product();
            match at {
                0 => (call.dtype, call.width) = (known()?, width),
                1 => call.scale_bytes = known()?.size() * width,
                _ => {}
            }
            (spans[at], count) = (span_of(&array), shape.first().copied().unwrap_or(0));
            arrays.push(array);
        }
        let [rows, scales, weights, picks] = spans;
        *(if is_own { &mut call.own } else { &mut call.placed }) = ExpertSide { count, rows, scales, weights, picks };
    }
    streams.run(table.py(), &arrays, |stream| work(&call, stream))
}
