//! Sharing things out: into as few bins as possible, evenly over a given number, or by speed.

pub mod balancing;
pub mod budgets;
pub mod groups;
pub mod packing;
pub mod replicas;
pub mod split;
