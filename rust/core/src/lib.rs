//! The algorithms and cost models of loadmaster. No Python types and no I/O.

mod arithmetic;
pub mod batches;
pub mod cancel;
pub mod checkpoint;
pub mod hardware;
pub mod inference;
pub mod lengths;
pub mod model;
pub mod parallel;
pub mod pareto;
pub mod partition;
pub mod placement;
mod random;
mod search_budget;
pub mod serving;
mod simplex;
pub mod training;
