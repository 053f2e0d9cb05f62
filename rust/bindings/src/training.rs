//! The training planner.

use loadmaster_core::cancel::Cancelled;
use loadmaster_core::hardware::Gpu;
use loadmaster_core::training::calibration::{self, Measured};
use loadmaster_core::training::estimate::{estimate, timeline};
use loadmaster_core::training::fit::{Observation, fit};
use loadmaster_core::training::pipeline::schedule::timeline::{Timed, Timeline};
use loadmaster_core::training::request::Request;
use loadmaster_core::training::runs::Run;
use loadmaster_core::training::search::{self, search_each};
use loadmaster_core::training::sizing;
use loadmaster_core::training::spec::job::Job;
use numpy::PyArray1;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::call::{Array, decode, encode, input_error, interruptible, signed};

/// A job, and if it has several types of GPU, each with its count.
fn job_of(json: &[u8]) -> PyResult<Job> {
    let (job, types): (Job, Vec<(Gpu, u64)>) = decode(json)?;
    Ok(if types.is_empty() { job } else { job.on_types(&types) })
}

/// The estimate of one layout.
#[pyfunction]
pub fn estimate_training(py: Python<'_>, job: &[u8], budget: &[u8], layout: &[u8]) -> PyResult<Vec<u8>> {
    py.detach(|| encode(&estimate(&job_of(job)?, &decode(budget)?, &decode(layout)?).map_err(input_error)?))
}

/// The margin that was kept, and for each job with its budget and choices, the `top` fastest layouts.
#[pyfunction]
pub fn plan_training(
    py: Python<'_>,
    attempts: Vec<[PyBackedBytes; 3]>,
    margins: Vec<f64>,
    top: usize,
) -> PyResult<Vec<u8>> {
    interruptible(py, |cancel| {
        let read = |[job, budget, choices]: &[PyBackedBytes; 3]| {
            Ok((job_of(job)?, decode(budget)?, decode(choices)?))
        };
        let attempts: Vec<_> = attempts.iter().map(read).collect::<PyResult<_>>()?;
        encode(&search_each(&attempts, &margins, top, cancel).map_err(input_error)?)
    })?
}

/// The numbers of GPUs on which a job that does not fit would.
#[pyfunction]
pub fn fewest_gpus(py: Python<'_>, job: &[u8], choices: &[u8]) -> PyResult<Vec<u8>> {
    interruptible(py, |cancel| {
        encode(&search::fewest_gpus(&job_of(job)?, &decode(choices)?, cancel).map_err(input_error)?)
    })?
}

/// The best count of one type of GPU. `plan` takes counts with their batches, and gives the `Trial` of the first.
#[pyfunction]
pub fn size_cluster(request: &[u8], plan: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
    encode(&sizing::size(&decode(request)?, |trials| decode(plan.call1((trials,))?.extract()?))?)
}

/// Those of the allowed batches that are worth trying on so many GPUs.
#[pyfunction]
pub fn batches_for(gpus: u64, gpus_per_node: u64, batches: Vec<u64>) -> Vec<u64> {
    sizing::batches_for(gpus, gpus_per_node, &batches)
}

/// The end of the last pass, each stage's passes in flight, and the numbers and times of every pass.
type Passes<'py> = (f64, Vec<u64>, Array<'py, i32>, Array<'py, f64>);

fn passes(py: Python<'_>, timeline: Timeline) -> Passes<'_> {
    (
        timeline.end_s,
        timeline.in_flight,
        signed(py, timeline.passes),
        PyArray1::from_vec(py, timeline.times_s),
    )
}

/// The timeline of a pipeline whose times are given.
#[pyfunction]
pub fn simulate_pipeline<'py>(py: Python<'py>, pipeline: &[u8]) -> PyResult<Passes<'py>> {
    Ok(passes(py, py.detach(|| decode::<Timed>(pipeline)?.timeline().map_err(input_error))?))
}

/// The timeline of one layout, and the time that follows its last pass.
#[pyfunction]
pub fn simulate_training<'py>(py: Python<'py>, job: &[u8], layout: &[u8]) -> PyResult<(Passes<'py>, f64)> {
    let (timeline, closing_s) =
        py.detach(|| timeline(&job_of(job)?, &decode(layout)?).map_err(input_error))?;
    Ok((passes(py, timeline), closing_s))
}

/// A run that is like the one at an index, but for its GPUs, `seq_len`, `global_batch` and layout.
type Resized = (usize, u64, u64, u64, Request);

/// A prediction for each of the resized runs.
#[pyfunction]
pub fn predict_runs(py: Python<'_>, runs: &[u8]) -> PyResult<Vec<u8>> {
    interruptible(py, |cancel| {
        let (mut described, resized): (Vec<Run>, Vec<Resized>) = decode(runs)?;
        let predict = |(at, gpus, seq_len, global_batch, layout): Resized| {
            let run = &mut described[at];
            (run.job.gpus, run.job.seq_len, run.job.global_batch) = (gpus, seq_len, global_batch);
            run.layout = layout;
            cancel.check().map(|()| run.predict())
        };
        let predictions: Result<Vec<_>, Cancelled> = resized.into_iter().map(predict).collect();
        encode(&predictions.map_err(input_error)?)
    })?
}

/// The constants for one user's system, with their cross-validated errors.
#[pyfunction]
pub fn calibrate(py: Python<'_>, runs: &[u8], defaults: &[u8]) -> PyResult<Vec<u8>> {
    interruptible(py, |cancel| {
        let runs: Vec<Measured> = decode(runs)?;
        encode(&calibration::calibrate(&runs, &decode(defaults)?, cancel).map_err(input_error)?)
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
