//! The inference planner.

use loadmaster_core::inference::spec::Illegal;
use loadmaster_core::inference::{estimate, search, traffic};
use pyo3::prelude::*;

use crate::call::{Borrowed, decode, detached, encode, unsigned};

pyo3::import_exception!(loadmaster.errors, NoLegalLayoutError);

fn illegal(cause: Illegal) -> PyErr {
    NoLegalLayoutError::new_err(cause.to_string())
}

/// What one replica does under a load.
#[pyfunction]
pub fn estimate_inference(py: Python<'_>, request: &[u8]) -> PyResult<Vec<u8>> {
    py.detach(|| encode(&decode::<estimate::Request>(request)?.estimate().map_err(illegal)?))
}

/// The cheapest replicas for a rate, or what came nearest.
#[pyfunction]
pub fn plan_inference(py: Python<'_>, request: &[u8]) -> PyResult<Vec<u8>> {
    let request: search::Request = py.detach(|| decode(request))?;
    detached(py, request.is_brief(), |cancel| encode(&request.plan(cancel).map_err(illegal)?))?
}

/// The histogram of a trace's lengths.
#[pyfunction]
pub fn bin_requests(py: Python<'_>, inputs: Borrowed<i32>, outputs: Borrowed<i32>) -> PyResult<Vec<u8>> {
    let (inputs, outputs) = (unsigned(&inputs)?, unsigned(&outputs)?);
    py.detach(|| encode(&traffic::histogram(inputs, outputs)))
}
