//! Serving an LLM with continuous batching: what one replica does under a load, and the cheapest replicas for a rate.
//!
//! `cost` times one step of the engine and `memory` sizes its KV cache, both as folds over the model's operators.
//! `scheduler` and `queue` turn steps into throughput and latency, `sizing` counts a layout's replicas, and `search`
//! tries the layouts.

mod cost;
pub mod estimate;
mod memory;
mod queue;
mod scheduler;
pub mod search;
mod sizing;
pub mod spec;
#[cfg(test)]
mod tests;
pub mod traffic;
