//! An array that is part of a larger one: a `warpring.Shard`, or a `DTensor`.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};
use pyo3::{PyTraverseError, PyVisit, intern};
use warpring::bindings::{Cut, Placement, placement_of};

use super::{Class, type_name};
use crate::arguments::whole_number;
use crate::errors::Outcome;
use crate::frameworks::helper;

/// Says where `array` lies in a larger one: at `offsets`, in a whole of `whole_shape`.
#[pyclass(frozen, module = "warpring")]
pub struct Shard {
    #[pyo3(get)]
    array: Py<PyAny>,
    place: warpring::Shard,
}

fn numbers_of(what: &str, numbers: &Bound<PyAny>) -> PyResult<Vec<usize>> {
    let refusal = |_| PyTypeError::new_err(format!("{what} must have a number for each dimension, not be {numbers:?}"));
    let each = format!("each of {what}");
    numbers.try_iter().map_err(refusal)?.map(|number| Ok(whole_number(&each, &number?)? as usize)).collect()
}

#[pymethods]
impl Shard {
    #[new]
    fn new(array: Bound<PyAny>, offsets: &Bound<PyAny>, whole_shape: &Bound<PyAny>) -> Outcome<Self> {
        let (class, shape) = (Class::of(&array)?, array.getattr_opt(intern!(array.py(), "shape"))?);
        let Some(shape) = shape.filter(|_| class.is_array() && class != Class::Shard) else {
            return Err(
                PyTypeError::new_err(format!("a Shard holds a plain array, not a {}", type_name(&array))).into()
            );
        };
        let place = warpring::Shard::new(&numbers_of("offsets", offsets)?, &numbers_of("whole_shape", whole_shape)?);
        placement_of(&place, &numbers_of("shape", &shape)?)?;
        Ok(Self { array: array.unbind(), place })
    }

    #[getter]
    fn offsets<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.place.offsets())
    }

    #[getter]
    fn whole_shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.place.whole_shape())
    }

    fn __repr__(&self, py: Python) -> PyResult<String> {
        let (array, place) = (self.array.bind(py), &self.place);
        let (kind, shape) = (type_name(array), numbers_of("shape", &array.getattr("shape")?)?);
        Ok(format!("<warpring.Shard: a {kind} of {shape:?} at {:?} of {:?}>", place.offsets(), place.whole_shape()))
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyType>, Bound<'py, PyTuple>)> {
        Ok((py.get_type::<Self>(), (&self.array, self.offsets(py)?, self.whole_shape(py)?).into_pyobject(py)?))
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.array)
    }
}

/// Autograd counts a `DTensor`'s changes apart from its local tensor's.
pub(super) fn is_dtensor(value: &Bound<PyAny>, class: Class) -> bool {
    class == Class::Shard && !value.is_exact_instance_of::<Shard>()
}

/// The array that this process has.
#[inline]
pub(super) fn local_of<'py>(shard: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    match shard.cast_exact::<Shard>() {
        Ok(own) => Ok(own.get().array.bind(shard.py()).clone()),
        Err(_) => helper!(shard.py(), "shards", "local_of").call1((shard,)),
    }
}

/// `shape` is the local array's.
#[inline]
pub(super) fn placement(shard: &Bound<PyAny>, shape: &[usize]) -> Outcome<Placement> {
    if let Ok(own) = shard.cast_exact::<Shard>() {
        return Ok(placement_of(&own.get().place, shape)?);
    }
    type Cuts = Vec<(usize, usize, usize, usize)>;
    let py = shard.py();
    let (whole, is_here, cuts): (Vec<usize>, bool, Option<Cuts>) =
        helper!(py, "shards", "cuts_of").call1((shard,))?.extract()?;
    let cut = |(dim, pieces, index, count)| Cut { dim, pieces, index, count };
    let boxes = match is_here {
        true => cuts.and_then(|cuts| Placement::of_cuts(&whole, &Vec::from_iter(cuts.into_iter().map(cut)), shape)),
        false => Some(Placement::nowhere(&whole)).filter(|nowhere| nowhere.fits(shape)),
    };
    let in_words = || helper!(py, "shards", "describe").call1((shard,))?.extract().map(Placement::Other);
    Ok(boxes.map_or_else(in_words, Ok)?)
}
