//! The serving planner.

use loadmaster_core::parallel;
use loadmaster_core::serving::frontier::frontier;
use loadmaster_core::serving::metrics::Metric;
use loadmaster_core::serving::scaling::{Kind, scale};
use loadmaster_core::serving::search::search;
use loadmaster_core::serving::workflow::{Allocation, Workflow};
use numpy::PyArray1;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::call::{
    Array, Borrowed, FEW_SAMPLES, decode, detached, encode, input_error, interruptible, unsigned,
};

/// Every figure of one allocation.
#[pyfunction]
pub fn evaluate_serving(py: Python<'_>, workflow: &[u8], allocation: &[u8]) -> PyResult<Vec<u8>> {
    py.detach(|| encode(&decode::<Workflow>(workflow)?.evaluate(&decode::<Allocation>(allocation)?)))
}

/// An array for each of `metrics`, with an entry for each row of `replicas`.
#[pyfunction]
pub fn evaluate_serving_many<'py>(
    py: Python<'py>,
    workflow: &[u8],
    columns: Vec<(usize, usize)>,
    replicas: Borrowed<'py, i32>,
    metrics: &[u8],
) -> PyResult<Vec<Array<'py, f64>>> {
    let (workflow, metrics): (Workflow, Vec<Metric>) = (decode(workflow)?, decode(metrics)?);
    let replicas = unsigned(&replicas)?;
    let mut arrays: Vec<_> =
        metrics.iter().map(|_| Vec::with_capacity(replicas.len() / columns.len())).collect();
    detached(py, replicas.len() < FEW_SAMPLES, |cancel| {
        workflow.evaluate_many(&columns, replicas, cancel, |row| {
            arrays.iter_mut().zip(&metrics).for_each(|(array, &metric)| array.push(row[metric]));
        })
    })?
    .map_err(input_error)?;
    Ok(arrays.into_iter().map(|array| PyArray1::from_vec(py, array)).collect())
}

/// For each workflow with its request: a plan with its bound and baseline, or why the fleet has no room.
#[pyfunction]
pub fn plan_serving(py: Python<'_>, variants: Vec<[PyBackedBytes; 2]>) -> PyResult<Vec<Vec<u8>>> {
    interruptible(py, |cancel| {
        let decoded = variants.iter().map(|[workflow, request]| Ok((decode(workflow)?, decode(request)?)));
        let found = search(&decoded.collect::<PyResult<Vec<_>>>()?, cancel).map_err(input_error)?;
        found.iter().map(encode).collect()
    })?
}

/// For each workflow with its request: the plans on a frontier, or why the fleet has no room.
#[pyfunction]
pub fn serving_frontier(py: Python<'_>, variants: Vec<[PyBackedBytes; 2]>) -> PyResult<Vec<Vec<u8>>> {
    interruptible(py, |cancel| {
        parallel::try_map(&variants, |[workflow, request]| {
            encode(&frontier(&decode(workflow)?, &decode(request)?, cancel).map_err(input_error)?)
        })
    })?
}

/// The GPUs for a rate of requests, or null if they are too many.
#[pyfunction]
pub fn scale_serving(
    py: Python<'_>,
    kinds: &[u8],
    requests_per_minute: f64,
    utilization: f64,
) -> PyResult<Vec<u8>> {
    py.detach(|| encode(&scale(&decode::<Vec<Kind>>(kinds)?, requests_per_minute, utilization)))
}
