//! The batch planner: what samples cost, and which go in which row, on which rank, in which step.

pub mod audit;
pub mod columns;
pub mod context_groups;
pub mod cost;
pub mod epoch;
pub mod forecast;
mod mixing;
pub mod rounds;
pub mod shards;
