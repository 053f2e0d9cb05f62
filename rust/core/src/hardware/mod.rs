//! A GPU and the system around it.

pub mod links;

use serde::Deserialize;

/// A GPU generation. It decides which kernels exist and how hard the power limit bites.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "kebab-case")]
#[expect(missing_docs, reason = "the vendors' names")]
pub enum Architecture {
    /// Turing too, which has the same formats and kernels.
    #[serde(alias = "turing")]
    Volta,
    Ampere,
    /// The RTX cards of the Blackwell generation too, which run the same kernels.
    #[serde(alias = "rtx-blackwell")]
    Ada,
    Hopper,
    Blackwell,
    BlackwellUltra,
    Cdna,
    Other,
}

/// One GPU with its links. Rates are per second and per direction.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Gpu {
    /// Its generation.
    pub architecture: Architecture,
    /// The memory that a program can see.
    pub memory_bytes: u64,
    /// The datasheet's dense 16-bit rate.
    pub peak_flops: f64,
    /// The datasheet's dense 8-bit rate, if it has one.
    pub fp8_flops: Option<f64>,
    /// The same in four bits.
    pub fp4_flops: Option<f64>,
    /// The best measured 16-bit matrix product, if published.
    pub matmul_flops: Option<f64>,
    /// Memory bandwidth.
    pub memory_bytes_per_s: f64,
    /// Whether that memory is GDDR, and not HBM.
    #[serde(default)]
    pub gddr: bool,
    /// The power limit, if published.
    pub power_w: Option<f64>,
    /// GPUs in one server.
    pub gpus_per_node: u64,
    /// GPUs that reach each other over the fast links: a server, or a rack.
    pub scale_up_domain: u64,
    /// Bandwidth of one GPU's fast links together.
    pub scale_up_bytes_per_s: f64,
    /// Whether the fast links run pair by pair, so that a small group uses only some of them.
    pub full_mesh: bool,
    /// Network bandwidth for each GPU.
    pub nic_bytes_per_s: f64,
    /// The RAM of one server.
    pub host_memory_bytes: u64,
}
