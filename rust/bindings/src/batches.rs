//! The batch planner.

use loadmaster_core::batches::audit::audit;
use loadmaster_core::batches::columns;
use loadmaster_core::batches::cost::CostModel;
use loadmaster_core::batches::epoch::Settings;
use loadmaster_core::batches::rounds::{self, Objective};
use loadmaster_core::batches::shards::{self, Costs, Dataset, Shards};
use loadmaster_core::partition::balancing::Problem;
use loadmaster_core::partition::packing::{Effort, Rules, pack};
use numpy::{Element, PyArray1, PyArrayMethods, PyReadwriteArray1, PyUntypedArray};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyInt, PyList};

use crate::call::{
    Array, Borrowed, decode, detached, encode, input_error, interruptible, is_few, signed, unsigned,
};
use crate::partition::BorrowedBudgets;

/// With a padding cost, regrouping tries every bin for every sample.
const FEW_TRIALS: usize = 10_000_000;

/// The samples of a window, and the limits on its bins.
#[derive(FromPyObject)]
pub struct Job<'py> {
    tokens: Borrowed<'py, i32>,
    costs: Borrowed<'py, f64>,
    padding: Borrowed<'py, f64>,
    budgets: BorrowedBudgets<'py>,
    seq_len: u32,
    slots: usize,
    bins_per_slot: usize,
}

impl Job<'_> {
    fn problem(&self) -> PyResult<Problem<'_>> {
        Ok(Problem {
            tokens: unsigned(&self.tokens)?,
            capacity: self.seq_len,
            budgets: self.budgets.get()?,
            padding: self.padding.as_slice()?,
            bins_per_slot: self.bins_per_slot,
            ..Problem::new(self.costs.as_slice()?, self.slots)
        })
    }
}

/// The coefficients of a model's FLOPs.
#[pyfunction]
pub fn model_cost(model: &[u8], passes: f64) -> PyResult<Vec<u8>> {
    encode(&CostModel::of(&decode(model)?, passes))
}

/// The cost of each sample. `tails` is empty for plain text. So is `image_ends`, or it gives where each sample's
/// runs end in `images`.
#[pyfunction]
pub fn sample_costs<'py>(
    py: Python<'py>,
    model: &[u8],
    prefixes: Borrowed<'py, i32>,
    tails: Borrowed<'py, f64>,
    images: Borrowed<'py, f64>,
    image_ends: Borrowed<'py, i32>,
) -> PyResult<Array<'py, f64>> {
    let model: CostModel = decode(model)?;
    let (prefixes, tails) = (prefixes.as_slice()?, tails.as_slice()?);
    let (images, mut ends, mut start) = (images.as_slice()?, unsigned(&image_ends)?.iter(), 0);
    let cost = |(sample, &prefix): (usize, &i32)| {
        let end = ends.next().map_or(0, |&end| end as usize);
        let runs = &images[std::mem::replace(&mut start, end)..end];
        model.of_sample(prefix.into(), tails.get(sample).copied().unwrap_or(0.0), runs)
    };
    Ok(PyArray1::from_vec(py, py.detach(|| prefixes.iter().enumerate().map(cost).collect())))
}

/// The bin of each sample, and the samples bin by bin, if `bins` are valid.
#[pyfunction]
pub fn audit_bins<'py>(
    py: Python<'py>,
    job: Job<'py>,
    lengths: Borrowed<'py, i32>,
    budgets: Vec<String>,
    bins: Vec<Vec<i64>>,
) -> PyResult<[Array<'py, i32>; 2]> {
    let (problem, lengths) = (job.problem()?, unsigned(&lengths)?);
    let bin_of = py.detach(|| audit(&problem, lengths, &budgets, &bins)).map_err(input_error)?;
    Ok([signed(py, bin_of), signed(py, bins.iter().flatten().map(|&sample| sample as u32).collect())])
}

/// The fewest bins that the samples are packed into without a long search.
#[pyfunction]
pub fn fewest_bins(
    py: Python<'_>,
    tokens: Borrowed<'_, i32>,
    seq_len: u32,
    budgets: BorrowedBudgets<'_>,
) -> PyResult<u32> {
    let (tokens, rules) = (unsigned(&tokens)?, Rules::plain(seq_len, budgets.get()?));
    let packing = detached(py, is_few(tokens.len(), rules.budgets), |cancel| {
        pack(tokens, &rules, Effort::Brief, &mut vec![0; tokens.len()], cancel)
    })?;
    Ok(packing.map_err(input_error)?.bins)
}

/// Valid bins with no thought for cost, or if there are none, the fewest that the samples were got into.
#[pyfunction]
pub fn unbalanced_bins<'py>(py: Python<'py>, job: Job<'py>) -> PyResult<(Option<Array<'py, i32>>, u32)> {
    let problem = job.problem()?;
    let found = detached(py, problem.costs.len() * problem.bins() < FEW_TRIALS, |cancel| {
        rounds::unbalanced(&problem, cancel)
    })?;
    Ok(match found.map_err(input_error)? {
        Ok(bin_of) => (Some(signed(py, bin_of)), problem.bins() as u32),
        Err(fewest) => (None, fewest),
    })
}

/// The bin of each sample after regrouping `start`, and a bound on the score.
#[pyfunction]
pub fn regroup<'py>(
    py: Python<'py>,
    job: Job<'py>,
    settings: &[u8],
    start: Borrowed<'py, i32>,
) -> PyResult<(Array<'py, i32>, f64)> {
    let (problem, start) = (job.problem()?, unsigned(&start)?);
    let (ranks, objective, algorithm) = decode(settings)?;
    let brief = problem.costs.len() * problem.bins().max(100) < FEW_TRIALS;
    let balanced = detached(py, brief, |cancel| {
        rounds::regroup(&problem, ranks, (objective, algorithm), start, cancel)
    })?
    .map_err(input_error)?;
    Ok((signed(py, balanced.bin_of), balanced.lower_bound))
}

/// The load of each slot.
#[pyfunction]
pub fn slot_loads<'py>(
    py: Python<'py>,
    job: Job<'py>,
    bin_of: Borrowed<'py, i32>,
) -> PyResult<Array<'py, f64>> {
    let (problem, bin_of) = (job.problem()?, unsigned(&bin_of)?);
    Ok(PyArray1::from_vec(py, py.detach(|| problem.loads(bin_of))))
}

/// The score of rounds with these loads.
#[pyfunction]
pub fn score_loads(objective: &[u8], loads: Borrowed<'_, f64>, ranks: usize) -> PyResult<f64> {
    Ok(decode::<Objective>(objective)?.score(loads.as_slice()?, ranks))
}

/// The samples of every epoch. Without `given_costs`, they cost what `formula` says.
#[derive(FromPyObject)]
pub struct PackedSamples<'py> {
    tokens: Borrowed<'py, i32>,
    multiple: u32,
    given_costs: Option<Borrowed<'py, f64>>,
    formula: PyBackedBytes,
    budgets: BorrowedBudgets<'py>,
    row_of: Borrowed<'py, i32>,
    rows: usize,
    capacity: u32,
    request: PyBackedBytes,
}

impl PackedSamples<'_> {
    fn dataset<'a>(&'a self, formula: &'a CostModel) -> PyResult<Dataset<'a>> {
        let given = self.given_costs.as_ref().map(Borrowed::as_slice).transpose()?;
        Ok(Dataset {
            tokens: unsigned(&self.tokens)?,
            capacity: self.capacity,
            multiple: self.multiple,
            costs: given.map_or(Costs::Model(formula), Costs::Given),
            budgets: self.budgets.get()?,
            row_of: unsigned(&self.row_of)?,
            rows: self.rows,
        })
    }
}

#[derive(IntoPyObject)]
pub struct Epoch<'py> {
    order: Array<'py, i32>,
    offsets: Array<'py, i32>,
    loads: Array<'py, f64>,
    efficiency: f64,
    imbalance: f64,
    baseline_imbalance: f64,
}

/// The shards of an epoch of so many samples, with so many different lengths.
#[pyfunction]
pub fn shard_count(samples: usize, lengths: usize, settings: &[u8]) -> PyResult<usize> {
    Ok(shards::shard_count(samples, lengths, &decode(settings)?))
}

/// One epoch's rows, dealt to shards.
#[pyclass(frozen)]
pub struct EpochShards(Shards);

#[pymethods]
impl EpochShards {
    #[new]
    fn new(py: Python<'_>, samples: PackedSamples<'_>, count: usize, epoch: u64) -> PyResult<Self> {
        let (settings, formula) = (decode(&samples.request)?, decode(&samples.formula)?);
        let dataset = samples.dataset(&formula)?;
        Ok(Self(py.detach(|| Shards::new(&dataset, &settings, count, epoch))))
    }

    /// The first round of each shard, and then where the last one ends.
    #[getter]
    fn first_rounds(&self) -> Vec<usize> {
        self.0.first_rounds.clone()
    }

    /// Every rank's batches in the shards from `start` up to `stop`.
    fn plan<'py>(
        &self,
        py: Python<'py>,
        samples: PackedSamples<'py>,
        start: usize,
        stop: usize,
    ) -> PyResult<Epoch<'py>> {
        let (settings, formula): (Settings, _) = (decode(&samples.request)?, decode(&samples.formula)?);
        let dataset = samples.dataset(&formula)?;
        let planned =
            interruptible(py, |cancel| self.0.plan(&dataset, start..stop, cancel))?.map_err(input_error)?;
        let rows = (planned.loads.len() * settings.rows_per_batch) as u64;
        let [imbalance, baseline_imbalance] = planned.imbalances(settings.ranks);
        Ok(Epoch {
            efficiency: planned.efficiency(rows, samples.capacity),
            imbalance,
            baseline_imbalance,
            order: signed(py, planned.batches.order),
            offsets: signed(py, planned.batches.offsets),
            loads: PyArray1::from_vec(py, planned.loads),
        })
    }
}

/// The items of `count` groups as lists, from group `first` on and `step` apart.
#[pyfunction]
pub fn group_lists<'py>(
    py: Python<'py>,
    order: Borrowed<'py, i32>,
    offsets: Borrowed<'py, i32>,
    first: isize,
    step: isize,
    count: isize,
) -> PyResult<Vec<Bound<'py, PyList>>> {
    let (order, offsets) = (order.as_slice()?, unsigned(&offsets)?);
    let list = |group: usize| PyList::new(py, &order[offsets[group] as usize..offsets[group + 1] as usize]);
    (0..count).map(|at| list((first + at * step).cast_unsigned())).collect()
}

/// Some columns end to end, and the size of each. None unless all are lists of `int` or flat arrays of whole numbers.
#[pyfunction]
pub fn join_integers<'py>(py: Python<'py>, columns: Vec<Bound<'py, PyAny>>) -> Option<[Array<'py, i64>; 2]> {
    let sizes: Vec<usize> = columns.iter().map(|column| column.len().ok()).collect::<Option<_>>()?;
    let mut joined = Vec::new();
    joined.try_reserve_exact(sizes.iter().try_fold(0_usize, |sum, &size| sum.checked_add(size))?).ok()?;
    for column in &columns {
        if let Ok(list) = column.cast_exact::<PyList>() {
            for item in list {
                joined.push(item.cast_exact::<PyInt>().ok()?.extract().ok()?);
            }
        } else if column.is_exact_instance_of::<PyUntypedArray>() {
            extend_by_array(&mut joined, column)?;
        } else {
            extend_by_array(&mut joined, &column.call_method0(intern!(py, "numpy")).ok()?)?; // A tensor.
        }
    }
    Some([
        PyArray1::from_vec(py, joined),
        PyArray1::from_iter(py, sizes.iter().map(|&size| size.cast_signed() as i64)),
    ])
}

fn extend_by_array(joined: &mut Vec<i64>, array: &Bound<'_, PyAny>) -> Option<()> {
    fn extend<T: Element + Copy + Into<i64>>(joined: &mut Vec<i64>, array: &Bound<'_, PyAny>) -> Option<()> {
        let borrowed = array.cast::<PyArray1<T>>().ok()?.try_readonly().ok()?;
        joined.extend(borrowed.as_slice().ok()?.iter().map(|&value| value.into()));
        Some(())
    }
    [extend::<i64>, extend::<i32>, extend::<u16>, extend::<u32>, extend::<i8>, extend::<u8>]
        .iter()
        .find_map(|extend| extend(joined, array))
}

/// Fills `joined` with runs of `sources`, each given as a source, a start and a stop.
#[pyfunction]
pub fn join_runs(
    py: Python<'_>,
    sources: Vec<Borrowed<'_, u8>>,
    runs: Borrowed<'_, i64>,
    mut joined: PyReadwriteArray1<'_, u8>,
) -> PyResult<()> {
    let sources = sources.iter().map(Borrowed::as_slice).collect::<Result<Vec<_>, _>>()?;
    let (runs, joined) = (runs.as_slice()?, joined.as_slice_mut()?);
    py.detach(|| columns::join_runs(&sources, runs, joined));
    Ok(())
}

/// The rows of some columns as text, each number after its column's prefix.
#[pyfunction]
pub fn column_lines(
    py: Python<'_>,
    prefixed: Vec<(String, Borrowed<'_, i32>)>,
    ending: &[u8],
) -> PyResult<Vec<u8>> {
    let borrowed = prefixed.iter().map(|(prefix, values)| Ok((prefix.as_bytes(), values.as_slice()?)));
    let borrowed = borrowed.collect::<PyResult<Vec<_>>>()?;
    Ok(py.detach(|| columns::lines(&borrowed, ending)))
}
