//! The GPUs that keep up with a stream of requests, each run as one allocation runs it. Nothing queues.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::evaluate::GpuFigures;
use super::workflow::{Allocation, Group, Rules, Workflow};

/// Far above any fleet, and low enough to count in.
const MOST_GPUS: f64 = 1e12;
/// Without this, rounding would add a replica to a load that fits exactly.
const LOAD_NOISE: f64 = 1e-14;

/// One kind of request. All kinds have the same stages, types of GPU and groups.
#[derive(Clone, Debug, Deserialize)]
pub struct Kind {
    /// Its workflow.
    pub workflow: Workflow,
    /// What one request runs on.
    pub allocation: Allocation,
    /// Its share of the output. The shares add up to one.
    pub share: f64,
}

/// What a stage needs of one type of GPU, or under rules with whole replicas, of one config.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Need {
    stage: usize,
    gpu: usize,
    /// None where widths are not told apart.
    devices: Option<u64>,
    /// For one request.
    base_gpus: u64,
    /// How long one request keeps those busy.
    time_s: f64,
    gpus: u64,
    /// The share of the time for which they are busy.
    utilization: f64,
}

/// A fleet for a rate.
#[derive(Clone, Debug, Serialize)]
pub struct Scaled {
    needs: Vec<Need>,
    gpus: Vec<GpuFigures>,
    cost_per_hour: f64,
}

/// The GPUs with which none is busy for more than `utilization` of the time, and never fewer than one request
/// takes. None if they are too many to count.
pub fn scale(kinds: &[Kind], requests_per_minute: f64, utilization: f64) -> Option<Scaled> {
    let Kind { workflow, allocation, .. } = kinds.first()?;
    let mut needs = BTreeMap::<_, Need>::new();
    for kind in kinds {
        for (key, need) in one_request(kind) {
            needs.entry(key).or_insert(Need { time_s: 0.0, ..need }).time_s += kind.share * need.time_s;
        }
    }
    let mut scaled: Allocation = vec![Vec::new(); allocation.len()];
    let mut used = vec![0; workflow.gpus.len()];
    for need in needs.values_mut() {
        let (load, devices) = (requests_per_minute * need.time_s / 60.0, need.devices.unwrap_or(1));
        let copies = (load / utilization * (1.0 - LOAD_NOISE)).max(1.0);
        let replicas = ((need.base_gpus / devices) as f64 * copies).ceil();
        if replicas * devices as f64 > MOST_GPUS {
            return None;
        }
        need.gpus = replicas as u64 * devices;
        need.utilization = load * need.base_gpus as f64 / need.gpus as f64;
        used[need.gpu] += need.gpus;
        let configs = &workflow.stages[need.stage].configs;
        let config =
            configs.iter().position(|config| config.gpu == need.gpu && Some(config.devices) == need.devices);
        scaled[need.stage].extend(config.map(|config| Group { config, replicas: replicas as u64 }));
    }
    let gpus = match workflow.rules {
        Rules::Deployable => workflow.held(&scaled),
        Rules::Streamwise => {
            used.iter().zip(&workflow.gpus).map(|(&used, gpu)| GpuFigures::loose(used, gpu)).collect()
        }
    };
    let rent = workflow.rent(used.into_iter(), |gpu, _| gpus[gpu].servers);
    let cost_per_hour =
        if workflow.rules == Rules::Deployable { rent.billed_per_hour } else { rent.used_per_hour };
    Some(Scaled { needs: needs.into_values().collect(), gpus, cost_per_hour })
}

/// The reference model holds all of a stage's GPUs of a type until the slowest of them ends. Whole replicas
/// go on to the next request as soon as they are free.
fn one_request(kind: &Kind) -> BTreeMap<(usize, usize, Option<u64>), Need> {
    let (workflow, mut needs) = (&kind.workflow, BTreeMap::new());
    for (stage, groups) in kind.allocation.iter().enumerate() {
        let mut loads = Vec::new();
        workflow.outcome_with(stage, groups, |load| loads.push(load));
        for (group, load) in groups.iter().zip(loads) {
            let config = &workflow.stages[stage].configs[group.config];
            let (devices, time_s) = match workflow.rules {
                Rules::Deployable => (Some(config.devices), load.busy_s / group.replicas as f64),
                Rules::Streamwise => (None, load.outcome.time_s),
            };
            let gpu = config.gpu;
            let need =
                needs.entry((stage, gpu, devices)).or_insert(Need { stage, gpu, devices, ..Need::default() });
            need.base_gpus += group.replicas * config.devices;
            need.time_s = need.time_s.max(time_s);
        }
    }
    needs
}
