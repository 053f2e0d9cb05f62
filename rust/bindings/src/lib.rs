//! `loadmaster._core`: converts, releases the GIL, calls the core and maps its errors.
//!
//! Descriptions and results cross as JSON, which both sides turn into typed records. Whatever has an
//! entry for each sample crosses as a NumPy array, which is borrowed.

#![expect(clippy::needless_pass_by_value, reason = "PyO3 hands borrowed arrays over by value")]

mod batches;
mod call;
mod checkpoint;
mod context_groups;
mod experts;
mod inference;
mod lengths;
mod offsets;
mod partition;
mod placement;
mod serving;
mod sweeps;
mod training;

use loadmaster_core::model::{Block, Model};
use pyo3::prelude::*;

/// A model's total, active and vision parameters.
#[pyfunction]
fn count_parameters(model: &[u8]) -> PyResult<(u64, u64, u64)> {
    let counts = call::decode::<Model>(model)?.counts();
    Ok((counts.total, counts.active, counts.vision))
}

/// What each kind of layer keeps of a sequence.
#[pyfunction]
fn layer_caches(model: &[u8]) -> PyResult<Vec<u8>> {
    let kinds = call::decode::<Model>(model)?.layer_kinds;
    call::encode(&kinds.iter().map(Block::cache).collect::<Vec<_>>())
}

/// The values that one sequence holds at inference.
#[pyfunction]
fn cached_values(model: &[u8], tokens: u64) -> PyResult<u128> {
    Ok(call::decode::<Model>(model)?.cached_values(tokens))
}

#[pymodule]
mod _core {
    #[pymodule_export]
    #[expect(non_upper_case_globals, reason = "Python's name")]
    const __version__: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    use super::batches::{
        EpochShards, audit_bins, column_lines, fewest_bins, group_lists, join_integers, join_runs,
        model_cost, regroup, sample_costs, score_loads, shard_count, slot_loads, unbalanced_bins,
    };
    #[pymodule_export]
    use super::call::{limit_threads, threads};
    #[pymodule_export]
    use super::checkpoint::{TensorTally, estimate_checkpoint};
    #[pymodule_export]
    use super::context_groups::context_groups;
    #[pymodule_export]
    use super::experts::place_experts;
    #[pymodule_export]
    use super::inference::{bin_requests, estimate_inference, plan_inference};
    #[pymodule_export]
    use super::lengths::{scan_json, scan_table, split_rows};
    #[pymodule_export]
    use super::offsets::{adapt_counts, even_counts, repair_counts};
    #[pymodule_export]
    use super::partition::{balance, group, pack, split_work};
    #[pymodule_export]
    use super::placement::plan_placement;
    #[pymodule_export]
    use super::serving::{
        evaluate_serving, evaluate_serving_many, plan_serving, scale_serving, serving_frontier,
    };
    #[pymodule_export]
    use super::sweeps::undominated;
    #[pymodule_export]
    use super::training::{
        batches_for, calibrate, estimate_training, fewest_gpus, fit_constants, plan_training, predict_runs,
        simulate_pipeline, simulate_training, size_cluster,
    };
    #[pymodule_export]
    use super::{cached_values, count_parameters, layer_caches};
}
