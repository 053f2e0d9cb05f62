//! Experts with replicas.

use loadmaster_core::partition::replicas::{self, Request};
use numpy::PyArray1;
use pyo3::prelude::*;

use crate::call::{Array, Borrowed, decode, detached, input_error, signed, unsigned};

/// A plan for fewer slots than this, in all layers, takes well under a second.
const FEW_SLOTS: usize = 20_000;

#[derive(IntoPyObject)]
pub struct Placed<'py> {
    expert_of: Array<'py, i32>,
    imbalances: Array<'py, f64>,
    baseline_imbalances: Array<'py, f64>,
    imbalance: f64,
    lower_bound: f64,
    baseline_imbalance: f64,
    previous_imbalance: Option<f64>,
    baseline_moves: usize,
    away: f64,
}

/// The expert in each slot. The tables are flat, layer after layer.
#[pyfunction]
pub fn place_experts<'py>(
    py: Python<'py>,
    loads: Borrowed<'py, f64>,
    previous: Borrowed<'py, i32>,
    request: &[u8],
) -> PyResult<Placed<'py>> {
    let (loads, previous, request): (_, _, Request) =
        (loads.as_slice()?, unsigned(&previous)?, decode(request)?);
    let brief = previous.is_empty() && loads.len() / request.shape.experts * request.shape.slots < FEW_SLOTS;
    let plan = detached(py, brief, |cancel| replicas::place(loads, previous, &request, cancel))?
        .map_err(input_error)?;
    Ok(Placed {
        expert_of: signed(py, plan.expert_of),
        imbalances: PyArray1::from_vec(py, plan.imbalances),
        baseline_imbalances: PyArray1::from_vec(py, plan.baseline_imbalances),
        imbalance: plan.imbalance,
        lower_bound: plan.lower_bound,
        baseline_imbalance: plan.baseline_imbalance,
        previous_imbalance: plan.previous_imbalance,
        baseline_moves: plan.baseline_moves,
        away: plan.away,
    })
}
