//! An assignment that is being improved.

use super::item::Item;
use super::problem::Problem;

/// Bundles are made up from this many of a bin's items, since a bundle names them by the bits of its id.
const MOST_BUNDLED: usize = 16;
const MOST_BUNDLES: usize = 140;
/// The id of the bundle that is the whole bin.
pub const EVERYTHING: u32 = u32::MAX;
/// The id of no item at all.
const NOTHING: u32 = u32::MAX;

/// What a bin offers in an exchange.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Offer {
    /// One item, or none.
    Single,
    /// Several.
    Bundle,
}

#[derive(Clone, Default)]
pub struct Bin {
    /// In the order of [`Item::rank`], and then one that stands for giving nothing.
    singles: Vec<Item>,
    /// By falling cost. Made when first needed.
    bundles: Vec<Item>,
    pub cost: f64,
    pub tokens: u32,
}

impl Bin {
    /// `items` are in the order of [`Item::rank`].
    pub fn new(mut items: Vec<Item>) -> Self {
        items.push(Item { id: NOTHING, ..Item::default() });
        let mut bin = Self { singles: items, ..Self::default() };
        bin.add_up();
        bin
    }

    /// From the start each time, since a running sum would round differently.
    fn add_up(&mut self) {
        (self.cost, self.tokens) =
            self.items().iter().fold((0.0, 0), |sum, item| (sum.0 + item.cost, sum.1 + item.tokens));
    }

    pub fn items(&self) -> &[Item] {
        &self.singles[..self.singles.len() - 1]
    }

    /// By falling cost. Bundles must have been made.
    pub fn offers(&self, offer: Offer) -> &[Item] {
        if offer == Offer::Single { &self.singles } else { &self.bundles }
    }

    /// The items that bundles are made up from: all of them, or an even spread.
    fn bundled(&self) -> impl Iterator<Item = &Item> + Clone {
        self.items().iter().step_by(self.items().len().div_ceil(MOST_BUNDLED).max(1))
    }

    /// Makes all bundles of up to as many items as [`MOST_BUNDLES`] allows, and returns how many are new.
    pub fn make_bundles(&mut self) -> usize {
        if !self.bundles.is_empty() {
            return 0;
        }
        let items: Vec<Item> = self.bundled().copied().collect();
        let (mut bundles, mut smaller) = (vec![Item::default()], 0..1);
        for size in 1..=items.len() {
            if bundles.len() + smaller.len() * (items.len() + 1 - size) / size > MOST_BUNDLES {
                bundles.push(Item { cost: self.cost, tokens: self.tokens, id: EVERYTHING });
                break;
            }
            for at in smaller.clone() {
                let Item { cost, tokens, id } = bundles[at];
                let later = items.iter().enumerate().skip((u32::BITS - id.leading_zeros()) as usize);
                bundles.extend(later.map(|(bit, item)| Item {
                    cost: cost + item.cost,
                    tokens: tokens + item.tokens,
                    id: id | 1 << bit,
                }));
            }
            smaller = smaller.end..bundles.len();
        }
        bundles.sort_unstable_by_key(Item::rank);
        self.bundles = bundles;
        self.bundles.len()
    }

    /// How many items an offer stands for.
    pub fn count(&self, offer: Offer, id: u32) -> usize {
        match offer {
            Offer::Single => (id != NOTHING).into(),
            Offer::Bundle if id == EVERYTHING => self.items().len(),
            Offer::Bundle => id.count_ones() as usize,
        }
    }

    /// The items that an offer stands for, or with `offered` off, the others.
    pub fn part(&self, offer: Offer, id: u32, offered: bool) -> impl Iterator<Item = &Item> + Clone {
        let stride = self.items().len().div_ceil(MOST_BUNDLED);
        let is_offered = move |at: usize, item: &Item| match offer {
            Offer::Single => item.id == id,
            Offer::Bundle => id == EVERYTHING || at.is_multiple_of(stride) && id >> (at / stride) & 1 == 1,
        };
        self.items()
            .iter()
            .enumerate()
            .filter(move |&(at, item)| is_offered(at, item) == offered)
            .map(|(_, item)| item)
    }

    /// Takes out the items that an offer stands for. [`Self::receive`] must follow.
    fn give(&mut self, offer: Offer, id: u32) -> Vec<Item> {
        if offer == Offer::Single {
            let place = self.items().iter().position(|item| item.id == id);
            return place.map(|at| self.singles.remove(at)).into_iter().collect();
        }
        let given: Vec<Item> = self.part(offer, id, true).copied().collect();
        let mut leaving = given.iter().peekable();
        self.singles.retain(|item| leaving.next_if(|next| next.id == item.id).is_none());
        given
    }

    fn receive(&mut self, items: Vec<Item>) {
        if items.len() > MOST_BUNDLED {
            // Inserting a whole bin item by item would take quadratic time. This sort merges the two runs.
            self.singles.extend(items);
            self.singles.sort_by_key(Item::rank);
        } else {
            for item in items {
                self.singles.insert(self.singles.partition_point(|there| there.rank() < item.rank()), item);
            }
        }
        self.bundles.clear();
        self.add_up();
    }
}

/// The items of every bin, and the load of every slot.
#[derive(Clone)]
pub struct Layout<'a> {
    pub(super) problem: &'a Problem<'a>,
    pub(super) bins: Vec<Bin>,
    pub(super) loads: Vec<f64>,
}

impl<'a> Layout<'a> {
    pub(super) fn new(problem: &'a Problem<'a>, falling: &[Item], bin_of: &[u32]) -> Self {
        let mut counts = vec![1; problem.bins()];
        for &bin in bin_of {
            counts[bin as usize] += 1;
        }
        let mut items: Vec<Vec<Item>> = counts.into_iter().map(Vec::with_capacity).collect();
        for item in falling {
            items[bin_of[item.id as usize] as usize].push(*item);
        }
        let mut layout = Self { problem, bins: items.into_iter().map(Bin::new).collect(), loads: Vec::new() };
        layout.loads = (0..problem.slots).map(|slot| layout.load(slot)).collect();
        layout
    }

    fn load(&self, slot: usize) -> f64 {
        let bins = &self.bins[self.problem.bins_of(slot)];
        bins.iter().map(|bin| bin.cost + self.problem.padding_cost(bin.tokens)).sum()
    }

    /// Two bins trade an offer each. They are changed in place: copying large ones would be most of the time.
    pub(super) fn swap(&mut self, offer: Offer, bins: [usize; 2], ids: [u32; 2]) {
        let [given, taken] = [0, 1].map(|side| self.bins[bins[side]].give(offer, ids[side]));
        for (at, items) in bins.into_iter().zip([taken, given]) {
            let mut bin = std::mem::take(&mut self.bins[at]);
            bin.receive(items);
            self.replace(at, bin);
        }
    }

    pub(super) fn replace(&mut self, at: usize, bin: Bin) {
        let slot = at / self.problem.bins_per_slot;
        self.bins[at] = bin;
        self.loads[slot] = self.load(slot);
    }

    /// The load of each slot.
    pub fn loads(&self) -> &[f64] {
        &self.loads
    }

    /// Renumbers the slots by falling load, so that heavy ones are neighbours.
    pub fn sort_slots(&mut self) {
        let mut slots: Vec<usize> = (0..self.problem.slots).collect();
        slots.sort_by(|&a, &b| self.loads[b].total_cmp(&self.loads[a]));
        let bins = slots.iter().flat_map(|&slot| self.problem.bins_of(slot));
        self.bins = bins.map(|bin| std::mem::take(&mut self.bins[bin])).collect();
        self.loads = slots.iter().map(|&slot| self.loads[slot]).collect();
    }

    /// The bin of each item.
    pub fn bin_of(&self) -> Vec<u32> {
        let mut bin_of = vec![0; self.problem.costs.len()];
        for (at, bin) in (0..).zip(&self.bins) {
            bin.items().iter().for_each(|item| bin_of[item.id as usize] = at);
        }
        bin_of
    }
}
