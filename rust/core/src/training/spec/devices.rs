//! Which type of GPU each stage of a pipeline has.

use serde::{Deserialize, Serialize};

/// The most types of GPU in one pipeline.
pub const MOST_TYPES: usize = 4;

/// Runs of stages, first to last, each as the index of its type among the job's types and its length. A type has at
/// most one run, since a step from one type to another crosses the network. Without any run, all stages are alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(from = "Vec<(u16, u16)>", into = "Vec<(u16, u16)>")]
pub struct StageDevices([(u16, u16); MOST_TYPES]);

impl StageDevices {
    /// That of a job on one type of GPU.
    pub const ALIKE: Self = Self([(0, 0); MOST_TYPES]);

    /// The type and the stages of each run.
    pub fn runs(self) -> impl Iterator<Item = (usize, u64)> + Clone {
        self.0.into_iter().filter(|run| run.1 > 0).map(|(kind, stages)| (kind.into(), stages.into()))
    }

    /// The type of each stage.
    pub fn kinds(self) -> impl Iterator<Item = usize> + Clone {
        self.runs().flat_map(|(kind, stages)| std::iter::repeat_n(kind, stages as usize))
    }

    /// The stages of all runs.
    pub fn stages(self) -> u64 {
        self.runs().map(|run| run.1).sum()
    }
}

impl From<Vec<(u16, u16)>> for StageDevices {
    fn from(runs: Vec<(u16, u16)>) -> Self {
        Self(std::array::from_fn(|at| runs.get(at).copied().unwrap_or_default()))
    }
}

impl From<StageDevices> for Vec<(u16, u16)> {
    fn from(devices: StageDevices) -> Self {
        devices.0.into_iter().filter(|run| run.1 > 0).collect()
    }
}
