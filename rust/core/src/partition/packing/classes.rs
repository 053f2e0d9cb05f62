//! From samples to classes of items that are alike, and back.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::assign_samples::{DROPPED, Dealer};
use super::histogram::Histogram;
use super::instance::Instance;
use super::{Length, Piece, Rules};

/// The instance of some samples and their further pieces, and how to find the class of each.
pub struct Classes {
    pub instance: Instance,
    /// With budgets: the class of each sample, and then of each piece. Without, a length tells its class.
    listed: Option<Vec<u32>>,
}

impl Classes {
    pub fn new<T: Length>(lengths: &[T], pieces: &[Piece], histogram: &Histogram, rules: &Rules) -> Self {
        let instance = Instance {
            capacity: rules.capacity / rules.multiple,
            max_items: rules.max_samples,
            sizes: Vec::new(),
            counts: Vec::new(),
            caps: rules.budgets.caps.to_vec(),
            footprints: Vec::new(),
        };
        if rules.budgets.is_empty() {
            Self::by_length(instance, pieces, histogram, rules)
        } else {
            let samples = (0..).zip(lengths).map(|(sample, length)| (sample, length.index() as u32));
            let items = samples.chain(pieces.iter().map(|piece| (piece.sample, piece.tokens())));
            Self::by_footprint(instance, items, rules)
        }
    }

    fn by_length(mut instance: Instance, pieces: &[Piece], histogram: &Histogram, rules: &Rules) -> Self {
        let lengths =
            histogram.entries.iter().copied().rev().chain(pieces.iter().map(|piece| (piece.tokens(), 1)));
        let mut sized: Vec<(u32, u32)> =
            lengths.filter_map(|(length, count)| Some((rules.size(length)?, count))).collect();
        sized.sort_unstable_by_key(|&(size, _)| Reverse(size));
        (instance.sizes, instance.counts) = sized
            .chunk_by(|a, b| a.0 == b.0)
            .map(|same| (same[0].0, same.iter().map(|&(_, count)| count).sum::<u32>()))
            .unzip();
        Self { instance, listed: None }
    }

    /// `items` gives the sample and the tokens of each.
    fn by_footprint(mut instance: Instance, items: impl Iterator<Item = (u32, u32)>, rules: &Rules) -> Self {
        let (mut numbers, mut key) = (HashMap::<Vec<u64>, u32>::new(), Vec::new());
        let mut listed: Vec<u32> = items
            .map(|(sample, tokens)| {
                let Some(size) = rules.size(tokens) else { return DROPPED };
                key.clear();
                key.push(size.into());
                key.extend(rules.budgets.of(sample).iter().map(|footprint| footprint.to_bits()));
                let fresh = numbers.len() as u32;
                numbers.get(&key).copied().unwrap_or_else(|| *numbers.entry(key.clone()).or_insert(fresh))
            })
            .collect();
        let mut falling: Vec<(Vec<u64>, u32)> = numbers.into_iter().collect();
        falling.sort_unstable_by(|a, b| b.cmp(a));
        let mut class_of = vec![0; falling.len()];
        for (class, (key, number)) in (0..).zip(&falling) {
            class_of[*number as usize] = class;
            instance.sizes.push(key[0] as u32);
            instance.footprints.extend(key[1..].iter().map(|&bits| f64::from_bits(bits)));
        }
        instance.counts = vec![0; falling.len()];
        for number in listed.iter_mut().filter(|number| **number != DROPPED) {
            *number = class_of[*number as usize];
            instance.counts[*number as usize] += 1;
        }
        Self { instance, listed: Some(listed) }
    }

    /// Writes the bin of each sample, and returns that of each piece.
    pub fn deal<T: Length>(
        &self,
        mut dealer: Dealer,
        (lengths, pieces): (&[T], &[Piece]),
        histogram: &Histogram,
        rules: &Rules,
        bin_of: &mut [u32],
    ) -> Vec<u32> {
        let mut bin_of_piece = vec![0; pieces.len()];
        if let Some(listed) = &self.listed {
            let (samples, pieces) = listed.split_at(lengths.len());
            dealer.deal(samples.iter().copied(), bin_of);
            dealer.deal(pieces.iter().copied(), &mut bin_of_piece);
            return bin_of_piece;
        }
        let search = |length: u32| {
            rules
                .size(length)
                .map_or(DROPPED, |size| self.instance.sizes.partition_point(|&other| other > size) as u32)
        };
        let mut table = vec![DROPPED; histogram.table_len];
        for &(length, _) in
            histogram.entries.iter().take_while(|entry| (entry.0 as usize) < histogram.table_len)
        {
            table[length as usize] = search(length);
        }
        let class =
            |length: &T| table.get(length.index()).copied().unwrap_or_else(|| search(length.index() as u32));
        dealer.deal(lengths.iter().map(class), bin_of);
        dealer.deal(pieces.iter().map(|piece| search(piece.tokens())), &mut bin_of_piece);
        bin_of_piece
    }
}
