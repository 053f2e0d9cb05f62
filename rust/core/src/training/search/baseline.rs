//! The layout that the usual rule of thumb gives, to show beside the best.
//!
//! After Narayanan et al., arXiv 2104.04473: split tensors within a node and add stages only as far as the
//! model needs to fit, and give the rest to data parallelism. Experts spread over one node, micro-batches
//! have one row, and recomputation and higher ZeRO stages come last.

use crate::arithmetic::divisors;
use crate::training::estimate::Priced;
use crate::training::job::Job;
use crate::training::layout::{Degrees, Recompute};
use crate::training::request::Request;
use crate::training::search::space::MOST_STAGES;

pub fn rule_of_thumb(job: &Job) -> Option<Degrees> {
    let sizes = divisors(job.gpus);
    let up_to = |most: u64| sizes.iter().copied().filter(move |&size| size <= most);
    let node = job.gpu.gpus_per_node;
    for recompute in [Recompute::None, Recompute::Full] {
        for &zero in job.rules.zero.iter().filter(|&&zero| zero > 0) {
            for (pp, tp) in up_to(MOST_STAGES).flat_map(|pp| up_to(node).map(move |tp| (pp, tp))) {
                let request = |ep| Request {
                    tp: Some(tp),
                    pp: Some(pp),
                    ep: Some(ep),
                    expert_tp: (ep > 1).then_some(1),
                    zero: Some(zero),
                    recompute: Some(recompute),
                    ..Request::default()
                };
                let legal = up_to(node).rev().find_map(|ep| request(ep).legal(job).ok());
                let fits = |degrees: &Degrees| {
                    Priced::new(job, degrees, &request(1).counts).peak_bytes() <= job.gpu.memory_bytes
                };
                if let Some(degrees) = legal.filter(fits) {
                    return Some(degrees);
                }
            }
        }
    }
    None
}
