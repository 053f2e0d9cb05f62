//! The placement planner.

use loadmaster_core::placement::request::Request;
use pyo3::prelude::*;

use crate::call::{decode, encode};

/// A placement, or what the machine is short of.
#[pyfunction]
pub fn plan_placement(py: Python<'_>, request: &[u8]) -> PyResult<Vec<u8>> {
    py.detach(|| encode(&decode::<Request>(request)?.place()))
}
