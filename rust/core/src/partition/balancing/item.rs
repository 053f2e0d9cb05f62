//! What is balanced, and a radix sort by [`Item::rank`]. A plain sort would take a third of the time of balancing them.

/// An item, or in an exchange several that move together.
#[derive(Clone, Copy, Debug, Default)]
pub struct Item {
    pub cost: f64,
    pub tokens: u32,
    pub id: u32,
}

impl Item {
    /// Sorts by falling cost, then falling tokens, then id.
    pub fn rank(&self) -> u128 {
        u128::from(!self.cost.to_bits()) << 64 | u128::from(!self.tokens) << 32 | u128::from(self.id)
    }
}

const DIGIT_BITS: u32 = 11;
/// Fewer than this are sorted faster by comparison alone.
const MANY: usize = 4096;

/// Two counting sorts on the leading bits in which the costs differ leave only short runs to compare.
pub fn sort_by_rank(items: &mut [Item]) {
    if items.len() < MANY {
        return items.sort_unstable_by_key(Item::rank);
    }
    let bits = items.iter().map(|item| item.cost.to_bits());
    let (least, most) = bits.fold((u64::MAX, 0), |(least, most), bits| (least.min(bits), most.max(bits)));
    let shift = (u64::BITS - (most - least).leading_zeros()).saturating_sub(2 * DIGIT_BITS);
    let lead = |item: &Item| ((most - item.cost.to_bits()) >> shift) as usize;
    let mut halfway = vec![Item::default(); items.len()];
    count_into(items, &mut halfway, |item| lead(item) % (1 << DIGIT_BITS));
    count_into(&halfway, items, |item| lead(item) >> DIGIT_BITS);
    for run in items.chunk_by_mut(|a, b| lead(a) == lead(b)) {
        run.sort_unstable_by_key(Item::rank);
    }
}

fn count_into(items: &[Item], sorted: &mut [Item], digit: impl Fn(&Item) -> usize) {
    let mut starts = vec![0; (1 << DIGIT_BITS) + 1];
    for item in items {
        starts[digit(item) + 1] += 1;
    }
    for at in 1..starts.len() {
        starts[at] += starts[at - 1];
    }
    for item in items {
        let next = &mut starts[digit(item)];
        sorted[*next] = *item;
        *next += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    #[test]
    fn it_is_the_order_of_a_comparison_sort() {
        let mut random = Random::new(0, 0);
        for (values, scale) in [(1, 1.0), (3, 1e-320), (1000, 0.1), (1 << 40, 1e250)] {
            let item =
                |id| Item { cost: random.below(values) as f64 * scale, tokens: random.below(3) as u32, id };
            let mut items: Vec<Item> = (0..2 * MANY as u32).map(item).collect();
            let mut ranks: Vec<u128> = items.iter().map(Item::rank).collect();
            ranks.sort_unstable();
            sort_by_rank(&mut items);
            assert!(items.iter().map(Item::rank).eq(ranks));
        }
    }
}
