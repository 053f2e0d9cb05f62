//! Sharing a mixed fleet of GPUs among the stages of a workflow.
//!
//! The model is that of StreamWise (Qiu et al., arXiv:2603.05800), with no model or GPU named in it.
//! `stage`, `playback`, `servers` and `metrics` hold every formula, and each solver scores its plans through them.

mod anneal;
mod bound;
pub mod evaluate;
mod exact;
pub mod frontier;
pub mod goal;
mod greedy;
pub mod metrics;
mod naive;
mod plan;
mod playback;
mod problem;
pub mod scaling;
pub mod search;
mod servers;
mod smallest;
mod solve;
mod stage;
#[cfg(test)]
mod tests;
pub mod workflow;
