//! Packing under several limits at once: size, the number of items, and budgets.
//!
//! Packing by size alone leaves the small items for last, where they fill bins by count or by budget with most
//! of the size unused. Here each bin in turn takes the item that uses most of whatever it would otherwise waste
//! most of, weighted by how many bins that limit still calls for. The idea is that of Leinberger, Karypis and
//! Kumar's "choose pack" (1999).

use super::instance::{Instance, Pattern, Solution};
use crate::cancel::{Cancel, Cancelled};

/// With two or more budgets a subtree's minima may come from different classes, and a search could visit the
/// whole tree in vain. One that gives up only closes a bin early.
const MOST_VISITS: u32 = 400;

/// The classes in falling order of one dimension (size, then each budget), under a tree of minima.
struct Shelf {
    classes: Vec<u32>,
    leaf_of: Vec<usize>,
    /// For each node, the least of each dimension among the classes below it that have items left.
    least: Vec<f64>,
    dimensions: usize,
}

impl Shelf {
    fn new(demands: &[f64], dimensions: usize, by: usize) -> Self {
        let mut classes: Vec<u32> = (0..(demands.len() / dimensions) as u32).collect();
        let demand = |class: u32| demands[class as usize * dimensions + by];
        classes.sort_by(|&a, &b| demand(b).total_cmp(&demand(a)));
        let leaves = classes.len().next_power_of_two();
        let (mut leaf_of, mut least) = (vec![0; classes.len()], vec![f64::INFINITY; 2 * leaves * dimensions]);
        for (leaf, &class) in (leaves..).zip(&classes) {
            leaf_of[class as usize] = leaf;
            least[leaf * dimensions..][..dimensions]
                .copy_from_slice(&demands[class as usize * dimensions..][..dimensions]);
        }
        let mut shelf = Self { classes, leaf_of, least, dimensions };
        (1..leaves).rev().for_each(|node| shelf.update(node));
        shelf
    }

    fn update(&mut self, node: usize) {
        let width = self.dimensions;
        for at in 0..width {
            let left = 2 * node * width + at;
            self.least[node * width + at] = self.least[left].min(self.least[left + width]);
        }
    }

    fn remove(&mut self, class: u32) {
        let mut node = self.leaf_of[class as usize];
        self.least[node * self.dimensions..][..self.dimensions].fill(f64::INFINITY);
        while node > 1 {
            node /= 2;
            self.update(node);
        }
    }

    /// The least of one dimension among the items that are left.
    fn smallest(&self, dimension: usize) -> f64 {
        self.least[self.dimensions + dimension]
    }

    /// The first class below `node` that fits in `room`.
    fn first_fit(&self, node: usize, room: &[f64], visits: &mut u32) -> Option<u32> {
        *visits += 1;
        if *visits > MOST_VISITS || self.least[node * self.dimensions..].iter().zip(room).any(|(a, b)| a > b)
        {
            return None;
        }
        match node.checked_sub(self.classes.len().next_power_of_two()) {
            Some(leaf) => Some(self.classes[leaf]),
            None => {
                self.first_fit(2 * node, room, visits).or_else(|| self.first_fit(2 * node + 1, room, visits))
            }
        }
    }
}

fn sell_out(shelves: &mut [Shelf], class: u32) {
    for shelf in shelves {
        shelf.remove(class);
    }
}

/// With `adapt` off, every item is chosen by size, which is first-fit decreasing.
pub fn scarcest_first(instance: &Instance, adapt: bool, cancel: &Cancel) -> Result<Solution, Cancelled> {
    let caps: Vec<f64> =
        [f64::from(instance.capacity)].into_iter().chain(instance.caps.iter().copied()).collect();
    let width = caps.len();
    let demands: Vec<f64> = (0..)
        .zip(&instance.sizes)
        .flat_map(|(class, &size)| {
            [size.into()].into_iter().chain(instance.budgets().of(class).iter().copied())
        })
        .collect();
    let demand = |class: u32| &demands[class as usize * width..][..width];
    let mut shelves: Vec<Shelf> =
        (0..if adapt { width } else { 1 }).map(|by| Shelf::new(&demands, width, by)).collect();
    let mut left = instance.counts.clone();
    for (class, _) in (0..).zip(&left).filter(|&(_, &count)| count == 0) {
        sell_out(&mut shelves, class);
    }
    let mut items_left = instance.items();
    let mut totals = vec![0.0; width];
    let add = |totals: &mut [f64], class: u32, times: f64| {
        totals.iter_mut().zip(demand(class)).for_each(|(total, one)| *total += times * one);
    };
    (0..).zip(&left).for_each(|(class, &count)| add(&mut totals, class, count.into()));

    let mut patterns = Vec::new();
    while items_left > 0 {
        cancel.check()?;
        let (mut items, mut room) = (Vec::new(), caps.clone());
        for places in (1..=instance.max_items).rev() {
            let waste =
                |at: usize| if caps[at] > 0.0 { room[at] / caps[at] * (totals[at] / caps[at]) } else { 0.0 };
            let by = (1..shelves.len()).fold(0, |best, at| if waste(at) > waste(best) { at } else { best });
            let most = f64::from(instance.max_items);
            let places_are_scarcest = adapt
                && !items.is_empty()
                && f64::from(places) / most * (items_left as f64 / most) > waste(by);
            let fillable = f64::from(places).min((room[by] / shelves[by].smallest(by)).floor());
            let modest = (places_are_scarcest && fillable > 1.0).then(|| {
                let mut share = room.clone();
                share[by] /= fillable;
                shelves[by].first_fit(1, &share, &mut 0)
            });
            let Some(class) = modest.flatten().or_else(|| shelves[by].first_fit(1, &room, &mut 0)) else {
                break;
            };
            add(&mut room, class, -1.0);
            items.push(class);
            left[class as usize] -= 1;
            if left[class as usize] == 0 {
                sell_out(&mut shelves, class);
            }
        }
        let pattern = Pattern::repeated(items, u32::MAX, &mut left);
        for &(class, copies) in &pattern.contents {
            add(&mut totals, class, -f64::from(pattern.bins * copies));
            items_left -= u64::from(pattern.bins * copies);
            if pattern.bins > 1 && left[class as usize] == 0 {
                sell_out(&mut shelves, class);
            }
        }
        patterns.push(pattern);
    }
    Ok(Solution::new(patterns))
}
