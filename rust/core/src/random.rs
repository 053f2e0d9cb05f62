//! Random numbers whose stream never changes, since saved sampler states depend on it.
//!
//! The generator is SplitMix64 (Steele, Lea and Flood, 2014).

/// A seeded stream.
#[derive(Clone, Debug)]
pub struct Random(u64);

impl Random {
    /// One of the unrelated streams that a seed has.
    pub fn new(seed: u64, stream: u64) -> Self {
        Self(Self(Self(seed).next() ^ stream).next())
    }

    /// One of the unrelated streams that this one has, where it stands.
    pub fn fork(&self, stream: u64) -> Self {
        Self::new(self.0, stream)
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    /// A number below `bound`. The bias is at most `bound / 2^64`.
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.next()) * bound as u128) >> 64) as usize
    }

    /// Fisher and Yates's shuffle.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }
}

#[cfg(test)]
pub mod tests {
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// The same cases on every run, and no files left behind.
    pub fn seeded(cases: u32) -> Config {
        Config { cases, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Config::default() }
    }

    #[test]
    fn every_order_of_three_is_as_likely() {
        let mut random = Random::new(0, 0);
        let mut seen = std::collections::BTreeMap::new();
        for _ in 0..60_000 {
            let mut items = [0, 1, 2];
            random.shuffle(&mut items);
            *seen.entry(items).or_insert(0) += 1;
        }
        assert_eq!(seen.len(), 6);
        assert!(seen.values().all(|count| (9_600..10_400).contains(count)), "{seen:?}");
    }
}
