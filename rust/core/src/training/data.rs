//! What a user's own samples do to a step: fewer real tokens, less attention, and a wait for the slowest rank.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use serde::Deserialize;

use super::job::Job;
use super::layout::Degrees;
use crate::batches::cost::CostModel;
use crate::batches::forecast::{Filling, Section, Waits};
use crate::model::keys_seen;

/// The lengths of one job's samples, with what has been worked out from them. Clones share that.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Vec<(u32, u32)>")]
pub struct Data(Arc<Known>);

#[derive(Debug, Default)]
struct Known {
    /// Each length, rising, with its count. There is at least one, and none is longer than a row.
    histogram: Vec<(u32, u32)>,
    keys: Memo<(Option<u64>, u64), f64>,
    fillings: Memo<u64, Filling>,
    sections: Memo<u64, Arc<Section>>,
    waits: Memo<(u64, u64, u64), Waits>,
}

#[derive(Debug)]
struct Memo<K, V>(Mutex<BTreeMap<K, V>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Ord, V: Clone> Memo<K, V> {
    fn get(&self, key: K, find: impl FnOnce() -> V) -> V {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(key).or_insert_with(find).clone()
    }

    fn known(&self, key: &K) -> Option<V> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(key).cloned()
    }
}

impl From<Vec<(u32, u32)>> for Data {
    fn from(histogram: Vec<(u32, u32)>) -> Self {
        Self(Arc::new(Known { histogram, ..Known::default() }))
    }
}

impl Data {
    /// The mean number of keys that a token attends to, when none sees another sample's.
    pub(super) fn keys_seen(&self, window: Option<u64>, multiple: u64) -> f64 {
        self.0.keys.get((window, multiple), || {
            let sizes = || {
                let rounded = |length: u32| u64::from(length).next_multiple_of(multiple) as f64;
                self.0
                    .histogram
                    .iter()
                    .map(move |&(length, count)| (rounded(length), rounded(length) * f64::from(count)))
            };
            let all: f64 = sizes().map(|(_, tokens)| tokens).sum();
            sizes().map(|(size, tokens)| tokens / all * keys_seen(window, size, true)).sum()
        })
    }

    pub(super) fn filling(&self, job: &Job, degrees: &Degrees) -> Filling {
        let multiple = degrees.sample_multiple();
        let find = || Filling::new(&self.0.histogram, job.seq_len as u32, multiple as u32, job.global_batch);
        self.0.fillings.get(multiple, find)
    }

    pub(super) fn waits(&self, job: &Job, degrees: &Degrees) -> Waits {
        self.0.waits.get(batching(degrees), || {
            if degrees.dp == 1 {
                return Waits::default();
            }
            let find = || {
                Arc::new(Section::new(
                    &self.0.histogram,
                    self.filling(job, degrees),
                    &CostModel::of(&job.model, 3.0),
                ))
            };
            self.0.sections.get(degrees.sample_multiple(), find).waits(degrees.dp, degrees.micro_batch)
        })
    }
}

/// All that the sampler needs to know of a layout.
fn batching(degrees: &Degrees) -> (u64, u64, u64) {
    (degrees.sample_multiple(), degrees.dp, degrees.micro_batch)
}

impl Job {
    /// The share of a step's tokens that are real.
    pub(super) fn fill(&self, degrees: &Degrees) -> f64 {
        self.data.as_ref().map_or(1.0, |data| data.filling(self, degrees).fill)
    }

    /// What waiting for the slowest rank adds to a step, as a share of it.
    pub(super) fn imbalance(&self, degrees: &Degrees) -> f64 {
        self.data.as_ref().map_or(0.0, |data| data.waits(self, degrees).balanced)
    }

    /// The time for a step's worth of real tokens, over that of a step with no waiting. It is at least 1.
    pub(super) fn stretch(&self, degrees: &Degrees) -> f64 {
        (1.0 + self.imbalance(degrees)) / self.fill(degrees)
    }

    /// No more than that, and found without running the balancer.
    pub(super) fn least_stretch(&self, degrees: &Degrees) -> f64 {
        let Some(data) = &self.data else { return 1.0 };
        (1.0 + data.0.waits.known(&batching(degrees)).map_or(0.0, |waits| waits.balanced))
            / self.fill(degrees)
    }
}
