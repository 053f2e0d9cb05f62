//! Checking bins that someone else made: a caller's reference, or a custom algorithm's answer.

use crate::partition::balancing::Problem;

/// What is wrong with them.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Flaw {
    /// Too many bins, or too few.
    #[error("it has {0} bins, where there must be {1}")]
    Count(usize, usize),
    /// A bin has no sample.
    #[error("bin {0} is empty")]
    Empty(usize),
    /// A bin names a sample that does not exist.
    #[error("bin {0} has sample {1}, but the samples are numbered from 0 up to {2}")]
    Unknown(usize, i64, usize),
    /// A sample stands twice.
    #[error("sample {0} is in bin {1} and again in bin {2}")]
    Twice(usize, u32, usize),
    /// A sample is in no bin.
    #[error("sample {0} is in no bin")]
    Missing(usize),
    /// A bin has too many tokens.
    #[error("bin {0} has {1} tokens, more than seq_len {2}")]
    Tokens(usize, u64, u32),
    /// A bin breaks a budget.
    #[error("bin {0} has {1} of {2}, more than the budget of {3}")]
    Budget(usize, f64, String, f64),
}

/// The bin of each sample. `lengths` are those of the samples before any was cut down to the capacity, and `names`
/// those of the budgets.
///
/// # Errors
/// The first flaw that is found.
pub fn audit(
    problem: &Problem,
    lengths: &[u32],
    names: &[String],
    bins: &[Vec<i64>],
) -> Result<Vec<u32>, Flaw> {
    if bins.len() != problem.bins() {
        return Err(Flaw::Count(bins.len(), problem.bins()));
    }
    let mut bin_of = vec![None; lengths.len()];
    for (bin, samples) in bins.iter().enumerate() {
        let mut tokens = 0;
        for &sample in samples {
            let known = usize::try_from(sample).ok().filter(|&sample| sample < lengths.len());
            let sample = known.ok_or(Flaw::Unknown(bin, sample, lengths.len()))?;
            if let Some(first) = bin_of[sample].replace(bin as u32) {
                return Err(Flaw::Twice(sample, first, bin));
            }
            tokens += u64::from(lengths[sample]);
        }
        if samples.is_empty() {
            return Err(Flaw::Empty(bin));
        }
        if samples.len() > 1 && tokens > problem.capacity.into() {
            return Err(Flaw::Tokens(bin, tokens, problem.capacity));
        }
        if let Some((budget, used)) = problem.budgets.broken_by(&samples.iter().map(|&sample| sample as u32))
        {
            return Err(Flaw::Budget(bin, used, names[budget].clone(), problem.budgets.caps[budget]));
        }
    }
    bin_of.into_iter().enumerate().map(|(sample, bin)| bin.ok_or(Flaw::Missing(sample))).collect()
}
