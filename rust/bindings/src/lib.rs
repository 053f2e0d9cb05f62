//! `loadmaster._core`: converts, releases the GIL, calls the core and maps its errors.
//!
//! Descriptions and results cross as JSON, which both sides turn into typed records.

mod call;
mod training;

use pyo3::prelude::*;

/// A model's total, active and vision parameters.
#[pyfunction]
fn count_parameters(model: &[u8]) -> PyResult<(u64, u64, u64)> {
    let counts = call::decode::<loadmaster_core::model::Model>(model)?.counts();
    Ok((counts.total, counts.active, counts.vision))
}

#[pymodule]
mod _core {
    #[pymodule_export]
    #[expect(non_upper_case_globals, reason = "Python's name")]
    const __version__: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    use super::count_parameters;
    #[pymodule_export]
    use super::training::{estimate_training, fit_constants, plan_training, predict_runs};
}
