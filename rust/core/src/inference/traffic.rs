//! The lengths of requests, as a short histogram. Its size bounds the work of an estimate, however long the trace.

use serde::{Deserialize, Serialize};

/// Prompts in one bin differ by under a fifth.
const BINS_AN_OCTAVE: f64 = 4.0;

/// Requests whose prompts are about as long. Lengths are means.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Bin {
    /// Of all requests.
    pub share: f64,
    /// In a prompt.
    pub input_tokens: f64,
    /// In an answer.
    pub output_tokens: f64,
    /// The mean square of that. Long answers take more steps, so they weigh more in the batch.
    pub output_square: f64,
}

/// All requests.
#[derive(Clone, Debug, Deserialize)]
pub struct Traffic {
    /// Their shares add up to one.
    pub bins: Vec<Bin>,
    /// The longest prompt with its answer.
    pub longest_tokens: u64,
    /// The longest answer.
    pub longest_output_tokens: u64,
    /// The share of each prompt that the prefix cache has.
    pub cached_share: f64,
}

/// The histogram of a trace.
pub fn histogram(inputs: &[u32], outputs: &[u32]) -> Vec<Bin> {
    let mut bins = [Bin::default(); 32 * BINS_AN_OCTAVE as usize + 1];
    for (&input, &output) in inputs.iter().zip(outputs) {
        let (input, output) = (f64::from(input), f64::from(output));
        let bin = &mut bins[(BINS_AN_OCTAVE * libm::log2(input)) as usize];
        bin.share += 1.0;
        bin.input_tokens += input;
        bin.output_tokens += output;
        bin.output_square += output * output;
    }
    let means = |sum: Bin| Bin {
        share: sum.share / inputs.len() as f64,
        input_tokens: sum.input_tokens / sum.share,
        output_tokens: sum.output_tokens / sum.share,
        output_square: sum.output_square / sum.share,
    };
    bins.into_iter().filter(|bin| bin.share > 0.0).map(means).collect()
}

impl Bin {
    /// The mean length of its answers so far, over their steps.
    pub fn written_tokens(&self) -> f64 {
        self.output_square / self.output_tokens / 2.0
    }
}

impl Traffic {
    /// Whether all answers are equally long.
    pub fn is_uniform(&self) -> bool {
        self.longest_output_tokens as f64 <= self.mean(|bin| bin.output_tokens) + 1.0
    }

    /// The mean square of the answers over their squared mean: 1 if they are equal, and 2 if exponential.
    pub fn output_spread(&self) -> f64 {
        self.mean(|bin| bin.output_square) / self.mean(|bin| bin.output_tokens).powi(2)
    }

    /// The mean over requests.
    pub fn mean(&self, of: impl Fn(&Bin) -> f64) -> f64 {
        self.bins.iter().map(|bin| bin.share * of(bin)).sum()
    }

    /// The mean over the sequences of a running batch.
    pub fn running_mean(&self, of: impl Fn(&Bin) -> f64) -> f64 {
        self.mean(|bin| bin.output_tokens * of(bin)) / self.mean(|bin| bin.output_tokens)
    }

    /// The tokens of a prompt that are prefilled. The last always is, since it gives the first logits.
    pub fn fresh_tokens(&self, bin: &Bin) -> f64 {
        (bin.input_tokens * (1.0 - self.cached_share)).max(1.0)
    }
}
