//! The training planner.

use loadmaster_core::cancel::Cancelled;
use loadmaster_core::training::estimate::estimate;
use loadmaster_core::training::fit::{Observation, fit};
use loadmaster_core::training::runs::Run;
use loadmaster_core::training::search::search;
use pyo3::prelude::*;

use crate::call::{decode, encode, input_error, interruptible};

/// The estimate of one layout.
#[pyfunction]
pub fn estimate_training(py: Python<'_>, job: &[u8], outlook: &[u8], layout: &[u8]) -> PyResult<Vec<u8>> {
    py.detach(|| encode(&estimate(&decode(job)?, &decode(outlook)?, &decode(layout)?).map_err(input_error)?))
}

/// The outcome of a search for the `top` fastest layouts.
#[pyfunction]
pub fn plan_training(
    py: Python<'_>,
    job: &[u8],
    outlook: &[u8],
    choices: &[u8],
    top: usize,
) -> PyResult<Vec<u8>> {
    interruptible(py, |cancel| {
        encode(
            &search(&decode(job)?, &decode(outlook)?, &decode(choices)?, top, cancel).map_err(input_error)?,
        )
    })?
}

/// A prediction for each logged run.
#[pyfunction]
pub fn predict_runs(py: Python<'_>, runs: &[u8]) -> PyResult<Vec<u8>> {
    interruptible(py, |cancel| {
        let runs: Vec<Run> = decode(runs)?;
        let predictions: Result<Vec<_>, Cancelled> =
            runs.iter().map(|run| cancel.check().map(|()| run.predict())).collect();
        encode(&predictions.map_err(input_error)?)
    })?
}

/// The constants that explain measured runs best.
#[pyfunction]
pub fn fit_constants(py: Python<'_>, observations: &[u8], prior: &[u8]) -> PyResult<Vec<u8>> {
    interruptible(py, |cancel| {
        let mut observations: Vec<Observation> = decode(observations)?;
        encode(&fit(&mut observations, &decode(prior)?, cancel).map_err(input_error)?)
    })?
}
