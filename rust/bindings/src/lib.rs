//! `loadmaster._core`
use pyo3::prelude::*;

#[pyfunction]
fn count_parameters(model: &[u8]) -> PyResult<(u64, u64, u64)> {
    let model: loadmaster_core::model::Model =
        serde_json::from_slice(model).map_err(|e| pyo3::exceptions::PyValueError::new_err(e.to_string()))?;
    let c = model.counts();
    Ok((c.total, c.active, c.vision))
}

#[pymodule]
mod _core {
    #[pymodule_export]
    use super::count_parameters;
}
