//! What every binding does around its call into the core.

use std::num::NonZeroUsize;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use loadmaster_core::cancel::Cancel;
use loadmaster_core::parallel;
use loadmaster_core::partition::budgets::Budgets;
use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;

pyo3::import_exception!(loadmaster.errors, InputError);
pyo3::import_exception!(loadmaster.errors, LoadmasterError);

/// How often the calling thread looks for Ctrl-C.
const SIGNAL_POLL: Duration = Duration::from_millis(50);

/// Work that takes longer than this shows its progress.
const LONG_WORK: Duration = Duration::from_secs(1);

/// Work on fewer samples than this takes well under a second.
pub const FEW_SAMPLES: usize = 100_000;

/// The same, where each budget multiplies the work.
pub fn is_few(samples: usize, budgets: Budgets) -> bool {
    samples * (1 + 8 * budgets.caps.len()) < FEW_SAMPLES
}

/// A new array.
pub type Array<'py, T> = Bound<'py, PyArray1<T>>;
/// A borrowed array.
pub type Borrowed<'py, T> = PyReadonlyArray1<'py, T>;

/// Indices and sizes are unsigned in the core and signed in NumPy, and below 2^31 in both.
pub fn signed(py: Python<'_>, values: Vec<u32>) -> Array<'_, i32> {
    PyArray1::from_vec(py, values.into_iter().map(u32::cast_signed).collect())
}

pub fn unsigned<'a>(array: &'a Borrowed<'_, i32>) -> PyResult<&'a [u32]> {
    Ok(bytemuck::cast_slice(array.as_slice()?))
}

pub fn input_error(cause: impl std::fmt::Display) -> PyErr {
    InputError::new_err(cause.to_string())
}

pub fn decode<T: DeserializeOwned>(json: &[u8]) -> PyResult<T> {
    serde_json::from_slice(json).map_err(input_error)
}

pub fn encode(value: &impl Serialize) -> PyResult<Vec<u8>> {
    serde_json::to_vec(value).map_err(|cause| LoadmasterError::new_err(cause.to_string()))
}

/// As [`interruptible`], except that `brief` work is spared the thread, which could take longer to start.
pub fn detached<T: Send>(py: Python<'_>, brief: bool, work: impl FnOnce(&Cancel) -> T + Send) -> PyResult<T> {
    if brief { Ok(py.detach(|| work(&Cancel::default()))) } else { interruptible(py, work) }
}

/// Runs `work` without the GIL, shows its progress if it is long, and stops it when a signal handler raises.
///
/// Python delivers signals only to the calling thread, so the work gets a thread of its own. That thread ends
/// with the call, which leaves nothing behind for a later fork to break.
pub fn interruptible<T: Send>(py: Python<'_>, work: impl FnOnce(&Cancel) -> T + Send) -> PyResult<T> {
    let (cancel, limit) = (&Cancel::default(), parallel::limit());
    let (began, mut meter) = (Instant::now(), None::<Py<PyAny>>);
    let mut poll = |py: Python<'_>| {
        py.check_signals()?;
        // A caller that limits the threads runs many calls, and shows their progress itself.
        if limit.is_none() && began.elapsed() > LONG_WORK {
            let meter = match &meter {
                Some(meter) => meter,
                None => meter.insert(py.import("loadmaster.results.text")?.call_method0("Meter")?.unbind()),
            };
            meter.call_method1(py, "show", cancel.progress())?;
        }
        PyResult::Ok(())
    };
    let result = py.detach(|| {
        std::thread::scope(|scope| {
            let (sender, receiver) = mpsc::channel();
            std::thread::Builder::new().spawn_scoped(scope, move || {
                parallel::set_limit(limit);
                drop(sender.send(work(cancel)));
            })?;
            loop {
                match receiver.recv_timeout(SIGNAL_POLL) {
                    Ok(result) => return Ok(result),
                    Err(RecvTimeoutError::Disconnected) => {
                        return Err(LoadmasterError::new_err("the core stopped"));
                    }
                    Err(RecvTimeoutError::Timeout) => {
                        Python::attach(&mut poll).inspect_err(|_| cancel.set())?;
                    }
                }
            }
        })
    });
    if let Some(meter) = meter {
        meter.call_method0(py, "close")?;
    }
    result
}

/// Limits the threads of the work that this thread asks for from now on.
#[pyfunction]
pub fn limit_threads(threads: NonZeroUsize) {
    parallel::set_limit(Some(threads));
}

/// The threads that work may use.
#[pyfunction]
pub fn threads() -> usize {
    parallel::threads()
}
