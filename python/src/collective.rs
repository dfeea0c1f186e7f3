//! From a collective's Python arguments to its spans.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use smallvec::{SmallVec, smallvec};
use warpring::bindings::tagged::Message;
use warpring::bindings::{Collective, ElementType, Kind, Part, Span, Task};
use warpring::{DType, Op, RawStream};

use crate::arguments::whole_number;
use crate::errors::{Outcome, invalid};
use crate::values::{Access, Array, Class, Streams, type_name};

/// The collective's name, its operation, the scale of a sum, and the root.
pub type Call<'py> = (PyBackedStr, PyBackedStr, Option<f64>, Bound<'py, PyAny>);
/// Arrays or `None`s, and perhaps the counts of elements into which the only one is cut.
pub type Side<'py> = (Vec<Bound<'py, PyAny>>, Option<Vec<Bound<'py, PyAny>>>);

/// Arrays, each with the rank that it goes to or comes from.
pub type Listed<'py> = Vec<(Bound<'py, PyAny>, Bound<'py, PyAny>)>;

type Spans = SmallVec<[Span; 1]>;

/// A call's arrays, made ready for it.
pub struct Operands<'py> {
    arrays: SmallVec<[Array<'py>; 2]>,
    inputs: Spans,
    outputs: Spans,
}

impl<'py> Operands<'py> {
    #[inline]
    pub fn in_place(value: &Bound<'py, PyAny>, is_written: bool, streams: &Streams) -> Outcome<Self> {
        let array = operand(value, if is_written { Access::Update } else { Access::Read }, streams)?;
        let spans = smallvec![span_of(&array)];
        Ok(Self { arrays: smallvec![array], inputs: spans.clone(), outputs: spans })
    }

    pub fn new(outputs: Side<'py>, inputs: Side<'py>, streams: &Streams) -> Outcome<Self> {
        let mut operands = Self { arrays: SmallVec::new(), inputs: Spans::new(), outputs: Spans::new() };
        operands.outputs = operands.add(outputs, Access::Write, streams)?;
        operands.inputs = operands.add(inputs, Access::Read, streams)?;
        Ok(operands)
    }

    fn add(&mut self, (values, counts): Side<'py>, access: Access, streams: &Streams) -> Outcome<Spans> {
        let (mut spans, mut held) = (Spans::with_capacity(values.len()), 0);
        for (index, value) in values.iter().enumerate() {
            // A list all-gather gives its input for every rank.
            if access == Access::Read && index > 0 && value.is(&values[index - 1]) {
                spans.push(spans[index - 1]);
                continue;
            }
            let array = (!value.is_none()).then(|| operand(value, access, streams)).transpose()?;
            spans.push(array.as_ref().map_or(Span::default(), span_of));
            held = array.as_ref().map_or(0, |array| array.leaf().shape.iter().product());
            self.arrays.extend(array);
        }
        let (Some(counts), &[whole]) = (counts, &*spans) else { return Ok(spans) };
        let counts =
            counts.iter().map(|count| Ok(whole_number("a count", count)? as usize)).collect::<PyResult<Vec<_>>>()?;
        if counts.iter().try_fold(0usize, |total, &count| total.checked_add(count)) != Some(held) {
            return Err(invalid(format!("the counts {counts:?} do not add up to the array's {held} elements")));
        }
        let lengths: Vec<_> = counts.iter().map(|count| count * (whole.len / held.max(1))).collect();
        Ok(whole.split(&lengths, lengths.len(), DType::U8)?.into())
    }

    /// Gives `work` the task and its stream, and keeps the arrays until it has run.
    #[inline]
    pub fn run(&self, call: Call, streams: &Streams, work: impl FnOnce(&[Task], &RawStream) -> Outcome) -> Outcome {
        let task = self.task(self.collective(&call)?);
        streams.run(call.3.py(), &self.arrays, |stream| work(&[task], stream))
    }

    /// For parts by rank. It leaves out `rank`'s own if that is in its place, and says whether no output overlaps anything.
    pub fn separate(&mut self, rank: usize) -> bool {
        let own = self.outputs.get(rank).filter(|&own| Some(own) == self.inputs.get(rank)).copied();
        if own.is_some() {
            (self.outputs[rank], self.inputs[rank]) = Default::default();
        }
        let written = self.outputs.iter().map(|&span| (span, true));
        Span::are_apart(written.chain(self.inputs.iter().chain(&own).map(|&span| (span, false))).collect())
    }

    /// The same call on each of many, unless some share memory.
    pub fn run_all(
        mut all: Vec<Self>,
        call: Call,
        streams: &Streams,
        work: impl FnOnce(&[Task], &RawStream) -> Outcome,
    ) -> Outcome<bool> {
        let calls = all.iter().map(|each| each.collective(&call)).collect::<Outcome<Vec<_>>>()?;
        let arrays = Vec::from_iter(all.iter_mut().flat_map(|each| each.arrays.drain(..)));
        let tasks = Vec::from_iter(all.iter().zip(calls).map(|(each, call)| each.task(call)));
        if !Task::are_independent(&tasks) {
            return Ok(false);
        }
        streams.run(call.3.py(), &arrays, |stream| work(&tasks, stream)).map(|()| true)
    }

    /// It has no spans yet.
    #[inline]
    fn collective(&self, (name, op, scale, root): &Call) -> Outcome<Collective<'static>> {
        let kind = Kind::ALL.iter().find(|(_, known)| *known == &**name);
        let kind = kind.ok_or_else(|| invalid(format!("{name} is no collective")))?.0;
        let (dtype, op, root) = (self.dtype(kind)?, op_of(op, *scale)?, whole_number("root", root)? as usize);
        Ok(Collective { kind, dtype, op, root, inputs: &[], outputs: &[] })
    }

    #[inline]
    fn task<'a>(&'a self, collective: Collective<'a>) -> Task<'a> {
        Task::Collective(Collective { inputs: &self.inputs, outputs: &self.outputs, ..collective })
    }

    /// An empty array's type does not count, since a rank with nothing to move may not know it.
    #[inline]
    fn dtype(&self, kind: Kind) -> PyResult<DType> {
        let mut used = self.arrays.iter().map(Array::leaf).filter(|leaf| leaf.len > 0).map(|leaf| &leaf.element);
        let element =
            used.next().or(self.arrays.first().map(|array| &array.leaf().element)).unwrap_or(&ElementType::Bytes);
        let name = |element: &ElementType| element.name().unwrap_or("plain bytes").to_owned();
        match (used.find(|other| *other != element), element) {
            (Some(other), _) => {
                let found = format!("{} and {}", name(element), name(other));
                Err(PyTypeError::new_err(format!("a collective's arrays must have one dtype, and these have {found}")))
            }
            (None, ElementType::Known(dtype)) => Ok(*dtype),
            (None, _) if kind.reduces() => Err(PyTypeError::new_err(format!("cannot reduce {}", name(element)))),
            (None, _) => Ok(DType::U8),
        }
    }
}

#[inline]
pub fn operand<'py>(value: &Bound<'py, PyAny>, access: Access, streams: &Streams) -> Outcome<Array<'py>> {
    let class = Class::of(value)?;
    if !class.is_array() {
        return Err(PyTypeError::new_err(format!(
            "a collective takes an array or a tensor, not a {}",
            type_name(value)
        ))
        .into());
    }
    let array = Array::prepared(value, class, access, streams)?;
    match (streams.gpu(), array.part()) {
        (Some(gpu), Part::Host { .. }) => Err(invalid(format!(
            "this group is on cuda:{}, and the {} is in host memory",
            gpu.ordinal(),
            type_name(value)
        ))),
        _ => Ok(array),
    }
}

pub fn messages_of<'py>(
    sends: Listed<'py>,
    receives: Listed<'py>,
    streams: &Streams,
) -> Outcome<(Vec<Array<'py>>, Vec<Message>)> {
    let read = |is_send, (value, peer): &(Bound<'py, PyAny>, Bound<'py, PyAny>)| {
        let array = operand(value, if is_send { Access::Read } else { Access::Write }, streams)?;
        let dtype = if let ElementType::Known(dtype) = array.leaf().element { dtype } else { DType::U8 };
        let message = Message { is_send, peer: whole_number("rank", peer)? as usize, span: span_of(&array), dtype };
        Ok((array, message))
    };
    sends.iter().map(|send| read(true, send)).chain(receives.iter().map(|receive| read(false, receive))).collect()
}

pub fn span_of(array: &Array) -> Span {
    match array.part() {
        Part::Host { address, len } => Span { address: address as u64, len },
        Part::Device { address, len } => Span { address, len },
        Part::Gap(_) => Span::default(),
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
