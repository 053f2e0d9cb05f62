//! The algorithms and cost models of loadmaster. No Python types and no I/O.

pub mod model;
