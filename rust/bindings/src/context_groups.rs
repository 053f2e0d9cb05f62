//! Dynamic context-parallel groups.

use loadmaster_core::batches::context_groups::{Rules, Step};
use numpy::PyArray1;
use pyo3::prelude::*;

use crate::call::{Array, Borrowed, decode, detached, input_error, signed, unsigned};

/// A step of fewer samples than this takes well under a second.
const FEW_SAMPLES: usize = 10_000;

/// Groups are numbered through the micro-batches, and within each by their ranks.
#[derive(IntoPyObject)]
pub struct Grouped<'py> {
    group_of: Array<'py, i32>,
    sizes: Array<'py, i32>,
    times: Array<'py, f64>,
    makespan: f64,
    lower_bound: f64,
    baseline_makespan: f64,
}

/// The group of each sample, unless no schedule was found.
#[pyfunction]
pub fn context_groups<'py>(
    py: Python<'py>,
    lengths: Borrowed<'py, i32>,
    costs: Borrowed<'py, f64>,
    rules: &[u8],
) -> PyResult<Option<Grouped<'py>>> {
    let rules: &Rules = &decode(rules)?;
    let step = Step { lengths: unsigned(&lengths)?, costs: costs.as_slice()?, rules };
    let planned =
        detached(py, step.lengths.len() < FEW_SAMPLES, |cancel| step.plan(cancel))?.map_err(input_error)?;
    Ok(planned.map(|planned| {
        let (groups, mut group_of) = (planned.schedule.batches.iter().flatten(), vec![0; step.lengths.len()]);
        for (number, group) in (0..).zip(groups.clone()) {
            group.samples.iter().for_each(|&sample| group_of[sample as usize] = number);
        }
        Grouped {
            group_of: signed(py, group_of),
            sizes: signed(py, groups.clone().map(|group| group.size as u32).collect()),
            times: PyArray1::from_iter(py, groups.map(|group| group.time)),
            makespan: planned.schedule.time(),
            lower_bound: planned.lower_bound,
            baseline_makespan: planned.baseline,
        }
    }))
}
