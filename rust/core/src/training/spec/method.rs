//! What a step learns from: samples, preference pairs, or completions that the model writes first.
//!
//! DPO is Rafailov et al., arXiv 2305.18290, and GRPO Shao et al., arXiv 2402.03300, both as TRL 1.20 runs them.

use serde::Deserialize;

/// The loss that is minimized.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    /// That of the next token.
    #[default]
    Sft,
    /// A sample is a pair of sequences.
    Dpo,
    /// A sample is a prompt with one of its completions.
    Grpo,
}

/// Where vLLM runs.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum VllmMode {
    /// On the GPUs that train, of which it keeps its share.
    #[default]
    Colocate,
    /// The same, but it gives its share back while they train.
    Sleep,
    /// On as many others.
    Server,
}

/// The method with its settings.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PostTraining {
    /// The method.
    pub method: Method,
    /// Whether every step runs the model as it was at the start.
    pub reference: bool,
    /// Completions of each prompt.
    pub generations: u64,
    /// The most tokens in one.
    pub completion_len: u64,
    /// The steps that learn from each batch of them.
    pub iterations: u64,
    /// vLLM's share of a GPU, if the user has said. At 0, the model that is trained generates.
    pub vllm_share: Option<f64>,
    /// Where vLLM runs.
    pub vllm_mode: VllmMode,
}

impl PostTraining {
    /// The sequences that one sample of a batch stands for.
    pub fn sequences(&self) -> f64 {
        if self.method == Method::Dpo { 2.0 } else { 1.0 }
    }

    /// Whether vLLM generates.
    pub fn uses_vllm(&self) -> bool {
        self.method == Method::Grpo && self.vllm_share != Some(0.0)
    }

    /// The steps that each sample is in, one after another.
    pub fn reuses(&self) -> u64 {
        self.iterations.max(1)
    }

    /// Forward passes over each sequence in the mean step. Those of the reference, and of the policy that wrote a
    /// completion which is used again, are made only once.
    pub fn forwards(&self) -> f64 {
        1.0 + (f64::from(self.reference) + f64::from(self.iterations > 1)) / self.reuses() as f64
    }
}
