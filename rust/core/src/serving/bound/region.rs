//! Boxes of totals, narrowed to the part in which a plan could lie.

use super::prices::{AXES, Cut, FIRST, GPUS, IDLE, Mix, Point, Pricer, RENT, TIME, WORK};
use crate::serving::goal::Score;
use crate::serving::metrics::{Metric, Outcome, Rent};
use crate::serving::problem::Problem;

/// Halvings with which an upper face is moved in.
const HALVINGS: usize = 16;

/// Every point from `low` to `high`.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub low: Point,
    pub high: Point,
}

/// The totals that a problem's goal depends on, and what is known of them.
pub struct Space<'a> {
    pub problem: &'a Problem<'a>,
    pub active: Vec<usize>,
    pub cuts: Vec<Cut>,
    /// It holds every plan.
    pub whole: Region,
    cheapest_server_per_hour: f64,
}

impl Region {
    pub fn halves(&self, axis: usize) -> [Self; 2] {
        let (mut lower, mut upper) = (*self, *self);
        lower.high[axis] = middle(self.low[axis], self.high[axis]);
        upper.low[axis] = lower.high[axis];
        [lower, upper]
    }
}

/// Totals span many powers of ten, and gaps are ratios.
fn middle(low: f64, high: f64) -> f64 {
    if low > 0.0 { (low * high).sqrt() } else { high / 16.0 }
}

impl<'a> Space<'a> {
    pub fn new(pricer: &Pricer<'a>) -> Self {
        use Metric::{Cost, CostGpus, CostPerHour, EnergyJ, FirstChunkS, Gpus, TbfS, TtffS};
        let problem = pricer.problem;
        let is_active = |axis: &usize| match *axis {
            TIME => true,
            FIRST => problem.goal.reads(&[TtffS, FirstChunkS, TbfS]),
            RENT => problem.goal.reads(&[Cost, CostGpus, CostPerHour]),
            GPUS => problem.goal.reads(&[Gpus]),
            _ => problem.goal.reads(&[EnergyJ]),
        };
        // No stage is slower or takes more work than one replica of its worst config.
        let mut high = Point::default();
        for mixes in &pricer.lone {
            let worst = |of: fn(&Mix) -> f64| mixes.iter().map(of).fold(0.0, f64::max);
            high[TIME] += worst(|mix| mix.time_s.max(mix.first_s));
            high[FIRST] += worst(|mix| mix.first_s);
            high[WORK] += worst(|mix| mix.work_j);
        }
        let mut cheapest_server_per_hour = f64::INFINITY;
        for (gpu, &count) in problem.workflow.gpus.iter().zip(problem.fleet).filter(|(_, count)| **count > 0)
        {
            high[RENT] += gpu.price_per_hour * count as f64;
            high[IDLE] += gpu.idle_w * count as f64;
            high[GPUS] += count as f64;
            cheapest_server_per_hour =
                cheapest_server_per_hour.min(gpu.price_per_hour * gpu.server_size as f64);
        }
        let whole = Region { low: Point::default(), high: high.map(|total| total * (1.0 + 1e-9)) };
        Self {
            problem,
            active: (0..AXES).filter(is_active).collect(),
            cuts: Vec::new(),
            whole,
            cheapest_server_per_hour,
        }
    }

    /// No plan in the region scores better.
    pub fn best_score(&self, region: &Region) -> Score {
        let (workflow, low) = (self.problem.workflow, &region.low);
        let time_s = if workflow.overlap { low[TIME].max(low[FIRST]) } else { low[TIME] };
        let all = Outcome { time_s, first_s: low[FIRST], work_j: low[WORK], idle_w: low[IDLE] };
        let billed_per_hour = low[RENT].max(self.cheapest_server_per_hour);
        let mut metrics =
            workflow.metrics(all, Rent { billed_per_hour, used_per_hour: low[RENT], gpus: low[GPUS] });
        metrics.tbf_s = workflow.between_frames_s(time_s, region.high[FIRST]);
        self.problem.goal.score(&metrics)
    }

    /// The part of a region that obeys every cut and limit, and has a value under `ceiling`.
    pub fn narrow(&self, mut region: Region, ceiling: f64) -> Option<Region> {
        self.raise(&mut region)?;
        let is_open = |region: &Region| {
            let score = self.best_score(region);
            score.is_feasible() && score.value < ceiling
        };
        if !is_open(&region) {
            return None;
        }
        if ceiling.is_finite() || !self.problem.goal.limits.is_empty() {
            for &axis in &self.active {
                let (mut open, mut probe) = (region.low[axis], region);
                probe.low[axis] = region.high[axis];
                for _ in 0..if is_open(&probe) { 0 } else { HALVINGS } {
                    probe.low[axis] = middle(open, region.high[axis]);
                    *(if is_open(&probe) { &mut open } else { &mut region.high[axis] }) = probe.low[axis];
                }
            }
            self.raise(&mut region)?;
        }
        is_open(&region).then_some(region)
    }

    /// Raises each lower face to what the cuts need of it when every other total is at its highest.
    fn raise(&self, region: &mut Region) -> Option<()> {
        for Cut { prices, least, .. } in &self.cuts {
            let paid: Point = std::array::from_fn(|axis| prices.on[axis] * region.high[axis]);
            if paid.iter().sum::<f64>() < *least {
                return None;
            }
            for &axis in &self.active {
                let others: f64 =
                    self.active.iter().filter(|&&other| other != axis).map(|&other| paid[other]).sum();
                if least - others > prices.on[axis] * region.low[axis] && prices.on[axis] > 0.0 {
                    region.low[axis] = ((least - others) / prices.on[axis]).min(region.high[axis]);
                }
            }
        }
        Some(())
    }

    /// The axis along which the score is least certain, and by what fraction.
    pub fn vaguest(&self, region: &Region) -> (usize, f64) {
        let best = self.best_score(region);
        let spread = |&axis: &usize| {
            let (mut raised, mut lowered) = (*region, *region);
            raised.low[axis] = region.high[axis];
            lowered.high[axis] = region.low[axis];
            let change = |score: Score| {
                score.excess + if score.value > best.value { 1.0 - best.value / score.value } else { 0.0 }
            };
            // The time between frames alone gains from a later first chunk.
            (
                axis,
                change(self.best_score(&raised)).max(if axis == FIRST {
                    change(self.best_score(&lowered))
                } else {
                    0.0
                }),
            )
        };
        self.active.iter().map(spread).max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or((TIME, 0.0))
    }
}
