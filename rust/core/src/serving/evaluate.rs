//! The figures of an allocation that is given.

use serde::Serialize;

use super::metrics::{Metrics, Outcome, cost};
use super::servers::{self, Servers};
use super::workflow::{Gpu, Group, Rules, Workflow};
use crate::cancel::{Cancel, Cancelled};

/// An allocation's figures, in all and in parts.
#[derive(Clone, Debug, Serialize)]
pub struct Evaluation {
    /// Of the whole request.
    pub metrics: Metrics,
    /// For each stage that needs GPUs.
    pub stages: Vec<StageFigures>,
    /// For each type of GPU.
    pub gpus: Vec<GpuFigures>,
}

/// What a stage or a group takes.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Figures {
    time_s: f64,
    /// None for a group that gets no work.
    first_s: Option<f64>,
    energy_j: f64,
    cost_gpus: f64,
}

/// A stage's figures.
#[derive(Clone, Debug, Serialize)]
pub struct StageFigures {
    figures: Figures,
    /// Each group, the units that it takes, and its figures.
    groups: Vec<(Group, u64, Figures)>,
}

/// What is held of one type of GPU.
#[derive(Clone, Debug, Serialize)]
pub struct GpuFigures {
    used: u64,
    pub(super) servers: u64,
    /// The fewest GPUs that a fleet must have.
    pub(super) reach: u64,
    /// Empty under rules that ignore servers.
    layout: Vec<Servers>,
}

impl GpuFigures {
    /// GPUs that are only counted, and not laid into servers.
    pub(super) fn loose(used: u64, gpu: &Gpu) -> Self {
        Self { used, servers: used.div_ceil(gpu.server_size), reach: used, layout: Vec::new() }
    }
}

impl Workflow {
    /// Every figure of an allocation that gives each stage a group.
    pub fn evaluate(&self, allocation: &[Vec<Group>]) -> Evaluation {
        let gpus = self.held(allocation);
        let rent = self.rent(gpus.iter().map(|gpu| gpu.used), |gpu, _| gpus[gpu].servers);
        let metrics = self.metrics(self.all(allocation), rent);
        let figures = |outcome: Outcome, per_hour: f64| Figures {
            time_s: outcome.time_s,
            first_s: Some(outcome.first_s).filter(|first_s| first_s.is_finite()),
            energy_j: outcome.energy_j(metrics.time_s),
            cost_gpus: cost(metrics.time_s, per_hour),
        };
        let stages = allocation.iter().enumerate().map(|(stage, groups)| {
            let per_hour = |group: &Group| {
                let config = &self.stages[stage].configs[group.config];
                (config.devices * group.replicas) as f64 * self.gpus[config.gpu].price_per_hour
            };
            let mut loads = Vec::new();
            let outcome = self.outcome_with(stage, groups, |load| loads.push(load));
            let parts = groups.iter().zip(loads);
            StageFigures {
                figures: figures(outcome, groups.iter().map(per_hour).sum()),
                groups: parts
                    .map(|(group, load)| (*group, load.units, figures(load.outcome, per_hour(group))))
                    .collect(),
            }
        });
        Evaluation { metrics, stages: stages.collect(), gpus }
    }

    /// The metrics of many allocations. Each row of `replicas` has a count, which may be zero, for each
    /// (stage, config) of `columns`, and leaves no stage empty.
    ///
    /// # Errors
    /// If it is cancelled.
    pub fn evaluate_many(
        &self,
        columns: &[(usize, usize)],
        replicas: &[u32],
        cancel: &Cancel,
        mut see: impl FnMut(Metrics),
    ) -> Result<(), Cancelled> {
        let mut order: Vec<usize> = (0..columns.len()).collect();
        order.sort_by_key(|&column| columns[column]);
        let needs_packing = self.needs_packing();
        let (mut allocation, mut used) = (vec![Vec::new(); self.stages.len()], vec![0; self.gpus.len()]);
        for row in replicas.chunks_exact(columns.len()) {
            cancel.check()?;
            allocation.iter_mut().for_each(Vec::clear);
            for &column in order.iter().filter(|&&column| row[column] > 0) {
                let (stage, config) = columns[column];
                allocation[stage].push(Group { config, replicas: row[column].into() });
            }
            self.count_gpus(&allocation, &mut used);
            let rent = self.rent(used.iter().copied(), |gpu, used| {
                if needs_packing[gpu] {
                    servers::count(&self.lay_out(&allocation, gpu))
                } else {
                    used.div_ceil(self.gpus[gpu].server_size)
                }
            });
            see(self.metrics(self.all(&allocation), rent));
        }
        Ok(())
    }

    /// What an allocation holds of each type of GPU.
    pub(super) fn held(&self, allocation: &[Vec<Group>]) -> Vec<GpuFigures> {
        let mut used = vec![0; self.gpus.len()];
        self.count_gpus(allocation, &mut used);
        let figures = |(gpu, used): (usize, u64)| {
            if self.rules == Rules::Streamwise {
                return GpuFigures::loose(used, &self.gpus[gpu]);
            }
            let (layout, size) = (self.lay_out(allocation, gpu), self.gpus[gpu].server_size);
            GpuFigures {
                used,
                servers: servers::count(&layout),
                reach: servers::reach(&layout, size),
                layout,
            }
        };
        used.into_iter().enumerate().map(figures).collect()
    }

    fn all(&self, allocation: &[Vec<Group>]) -> Outcome {
        let outcomes = allocation.iter().enumerate().map(|(stage, groups)| self.outcome(stage, groups));
        outcomes.fold(self.fixed_outcome(), |all, outcome| self.chain(all, outcome))
    }
}
