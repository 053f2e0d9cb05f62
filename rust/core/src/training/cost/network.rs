//! The groups of a training job's ranks, on the links that they cross.

use crate::hardware::Architecture;
use crate::hardware::links::Fabric;
pub use crate::hardware::links::Group;
use crate::training::spec::job::Job;
use crate::training::spec::layout::Degrees;

impl Group {
    /// The group of `size` ranks that lie `stride` apart.
    pub(in crate::training) fn new(job: &Job, size: u64, stride: u64) -> Self {
        Self::on(&job.gpu, &fabric(job), size, job.ranks_sharing_a_domain(size, stride))
    }

    /// The stages of a pipeline. Those on different types of GPU meet over the network.
    pub(in crate::training) fn of_stages(job: &Job, degrees: &Degrees) -> Self {
        let mut group = Self::new(job, degrees.pp, degrees.stage_gpus());
        if let Some(nic_bytes_per_s) = job.slowest_nic_bytes_per_s {
            group.pair_bytes_per_s = nic_bytes_per_s * fabric(job).network_efficiency;
        }
        group
    }
}

/// Networks that were built for Hopper and later have a rail for each GPU, and route around busy links.
fn fabric(job: &Job) -> Fabric {
    let constants = &job.constants;
    let (efficiency, congestion) = match job.gpu.architecture {
        Architecture::Volta | Architecture::Ampere | Architecture::Ada | Architecture::Other => {
            (constants.network_efficiency_older, constants.congestion_older)
        }
        _ => (constants.network_efficiency, constants.congestion),
    };
    Fabric {
        scale_up_efficiency: constants.scale_up_efficiency,
        network_efficiency: efficiency.min(1.0),
        congestion,
        nic_exponent: constants.nic_exponent,
        message_s: constants.message_s,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::training::fixtures::job;

    #[test]
    fn a_group_crosses_the_network_exactly_when_some_copy_of_it_spans_two_nodes() {
        for gpus in [8, 12, 24, 48, 64] {
            let job = job(gpus, false);
            let shapes = (1..=gpus).flat_map(|size| (1..=gpus).map(move |stride| (size, stride)));
            for (size, stride) in shapes.filter(|&(size, stride)| size > 1 && gpus % (size * stride) == 0) {
                let firsts = (0..gpus).filter(|rank| rank / stride % size == 0);
                let spans = firsts.into_iter().any(|first| first / 8 != (first + (size - 1) * stride) / 8);
                assert_eq!(
                    job.ranks_sharing_a_domain(size, stride) < size,
                    spans,
                    "{size} x {stride} on {gpus}"
                );
            }
        }
    }

    #[test]
    fn a_rack_holds_the_largest_whole_block() {
        let mut job = job(256, false);
        (job.gpu.gpus_per_node, job.gpu.scale_up_domain) = (4, 72);
        let sharing = [(64, 1), (128, 1), (32, 4), (2, 128)]
            .map(|(size, stride)| job.ranks_sharing_a_domain(size, stride));
        assert_eq!(sharing, [64, 64, 16, 1]);
    }

    #[test]
    fn a_pair_in_a_full_mesh_has_one_link_of_seven() {
        let mut job = job(8, false);
        let switched = [2, 8].map(|size| Group::new(&job, size, 1).ring_bytes_per_s);
        job.gpu.full_mesh = true;
        let meshed = [2, 8].map(|size| Group::new(&job, size, 1).ring_bytes_per_s);
        assert!((switched[0] / meshed[0] - 7.0).abs() < 1e-9 && (switched[1] / meshed[1] - 1.0).abs() < 1e-9);
    }
}
