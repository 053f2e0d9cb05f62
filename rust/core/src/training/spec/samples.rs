//! What a user's own samples do to a step: fewer real tokens, less attention, and a wait for the slowest rank.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use serde::Deserialize;

use super::layout::Degrees;
use crate::batches::cost::CostModel;
use crate::batches::forecast::{Filling, Section, Waits};
use crate::model::{Model, keys_seen};

/// The lengths of one job's samples, with what has been worked out from them. Clones share that.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Vec<(u32, u32)>")]
pub struct Samples(Arc<Known>);

#[derive(Debug, Default)]
struct Known {
    /// Each length, rising, with its count. There is at least one, and none is longer than a sequence.
    histogram: Vec<(u32, u32)>,
    keys: Memo<(Option<u64>, u64), f64>,
    fillings: Memo<u64, Filling>,
    longest: Memo<(u64, u64), f64>,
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

impl From<Vec<(u32, u32)>> for Samples {
    fn from(histogram: Vec<(u32, u32)>) -> Self {
        Self(Arc::new(Known { histogram, ..Known::default() }))
    }
}

impl Samples {
    /// The mean number of keys that a token attends to, when none sees another sample's.
    pub(in crate::training) fn keys_seen(&self, window: Option<u64>, multiple: u64) -> f64 {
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

    pub(in crate::training) fn count(&self) -> u64 {
        self.0.histogram.iter().map(|&(_, count)| u64::from(count)).sum()
    }

    pub(in crate::training) fn tokens(&self) -> f64 {
        self.0.histogram.iter().map(|&(length, count)| f64::from(length) * f64::from(count)).sum()
    }

    /// The longest of so many different ones that are drawn at random, rounded up to `multiple`: its mean, and the most it can be.
    pub(in crate::training) fn longest_of(&self, drawn: u64, multiple: u64) -> (f64, f64) {
        let rounded = |length: u32| u64::from(length).next_multiple_of(multiple.max(1)) as f64;
        let mean = self.0.longest.get((drawn, multiple), || {
            let (all, mut passed, mut below, mut mean) = (self.count() as f64, 0.0, 0.0, 0.0);
            let drawn = all.min(drawn as f64);
            let log_draws = |among: f64| libm::lgamma(among + 1.0) - libm::lgamma(among + 1.0 - drawn);
            let log_all = log_draws(all);
            for &(length, count) in &self.0.histogram {
                passed += f64::from(count);
                let within = if passed < drawn { 0.0 } else { libm::exp(log_draws(passed) - log_all) };
                (mean, below) = (mean + rounded(length) * (within - below), within);
            }
            mean
        });
        (mean, self.0.histogram.last().map_or(mean, |&(length, _)| rounded(length)))
    }

    /// With a `window`, the framework packs so many samples at a time.
    pub(in crate::training) fn filling(
        &self,
        seq_len: u64,
        global_batch: u64,
        degrees: &Degrees,
        window: Option<u64>,
    ) -> Filling {
        let (histogram, multiple) = (&self.0.histogram, degrees.sample_multiple());
        let find = || match window {
            None => Filling::new(histogram, seq_len as u32, multiple as u32, global_batch),
            Some(window) => {
                Filling::in_windows(histogram, seq_len as u32, multiple as u32, global_batch, window)
            }
        };
        self.0.fillings.get(multiple, find)
    }

    pub(in crate::training) fn waits(
        &self,
        model: &Model,
        filling: Filling,
        degrees: &Degrees,
        is_balanced: bool,
    ) -> Waits {
        self.0.waits.get(batching(degrees), || {
            if degrees.dp == 1 {
                return Waits::default();
            }
            let find = || Arc::new(Section::new(&self.0.histogram, filling, &CostModel::of(model, 3.0)));
            let waits =
                self.0.sections.get(degrees.sample_multiple(), find).waits(degrees.dp, degrees.micro_batch);
            if is_balanced { waits } else { Waits { balanced: waits.as_they_come, ..waits } }
        })
    }

    /// The waits, if the balancer has been run for such a layout.
    pub(super) fn known_waits(&self, degrees: &Degrees) -> Option<Waits> {
        self.0.waits.known(&batching(degrees))
    }
}

/// All that the sampler needs to know of a layout.
fn batching(degrees: &Degrees) -> (u64, u64, u64) {
    (degrees.sample_multiple(), degrees.dp, degrees.micro_batch)
}
