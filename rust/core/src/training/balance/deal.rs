//! From the layers of each stage to those of each slot.

use super::Balancer;

/// How a stage's layers are dealt to its chunks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Deal {
    /// As evenly as they divide. Late chunks get the rest, since they hold their activations for the shortest time.
    Level,
    /// The middle chunks are alike on all stages, and thicker than they need be by so many layers. The first and the
    /// last are thin, which fills and drains the pipeline sooner, and leaves less in memory.
    Tapered(u64),
}

impl Balancer<'_> {
    /// The time of the embedding or of the head, if the slot has one, in whole layers.
    pub(super) fn end_layers(&self, slot: usize) -> u64 {
        let both = [(0, &self.parts.front), (self.usual.slots() - 1, &self.parts.back)];
        let own = both.into_iter().filter(|&(end, _)| end == slot);
        let end_s: f64 = own.map(|(_, part)| part[self.degrees.recompute].busy.total_s()).sum();
        if end_s == 0.0 { 0 } else { (end_s / self.common_layer().1.busy.total_s()).round().min(1e6) as u64 }
    }

    pub(super) fn dealt(&self, layers: &[u64], deal: Deal) -> Vec<u64> {
        if !self.freedom.moves_layers {
            return self.usual.counts().to_vec();
        }
        let (slots, chunks) = (self.usual.slots(), self.degrees.vpp);
        let ends: Vec<u64> = (0..slots).map(|slot| self.end_layers(slot)).collect();
        let height = match deal {
            Deal::Level => 0,
            Deal::Tapered(more) => layers.iter().max().map_or(0, |most| most.div_ceil(chunks)) + more,
        };
        let mut counts: Vec<u64> =
            (0..slots).map(|slot| height.saturating_sub(ends[slot]).max(self.fewest_layers(slot))).collect();
        for (stage, &wanted) in layers.iter().enumerate() {
            let dealt: u64 = self.slots_of(stage).map(|slot| counts[slot]).sum();
            for _ in dealt..wanted {
                let lightest = self.slots_of(stage).rev().min_by_key(|&slot| counts[slot] + ends[slot]);
                counts[lightest.unwrap_or(stage)] += 1;
            }
            // Early stages give up more of their first chunk, and late ones more of their last.
            let lean = |chunk: u64| {
                (self.stages + if 2 * chunk < chunks { 2 * (self.stages - stage) } else { 2 * stage }) as u64
            };
            for _ in wanted..dealt {
                let givers = (0..)
                    .zip(self.slots_of(stage))
                    .filter(|&(_, slot)| counts[slot] > self.fewest_layers(slot));
                let outermost = givers.max_by_key(|&(chunk, slot): &(u64, usize)| {
                    (chunk.abs_diff(chunks - 1 - chunk), (counts[slot] + ends[slot]) * lean(chunk))
                });
                counts[outermost.map_or(stage, |(_, slot)| slot)] -= 1;
            }
        }
        counts
    }
}
