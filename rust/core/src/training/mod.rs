//! Which parallel layout trains a model fastest on a cluster, and does it fit?
//!
//! One chain of functions prices a layout, for the search, a single estimate and a logged run alike:
//! `cost` gives each part of the model on one GPU, `placement` lays the parts over a pipeline's slots,
//! `stages` adds them up, and `schedule` runs the step. `balance` looks for the placement that makes it shortest.

mod balance;
pub mod constants;
mod cost;
pub mod data;
pub mod estimate;
pub mod fit;
#[cfg(test)]
mod fixtures;
pub mod job;
pub mod layout;
mod memory;
pub mod offsets;
mod placement;
pub mod recipe;
pub mod refusal;
pub mod request;
mod rules;
pub mod runs;
pub mod schedule;
pub mod search;
mod stages;
pub mod team;
pub mod tuning;
