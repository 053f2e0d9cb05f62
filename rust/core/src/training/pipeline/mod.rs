//! A model laid over pipeline stages: which layers go where, what each stage then costs, and how long a step takes.

pub(super) mod balance;
pub(super) mod hardware;
pub(super) mod layer_split;
pub mod offsets;
pub mod schedule;
pub(super) mod stages;
