//! The algorithms and cost models of loadmaster. No Python types and no I/O.

mod arithmetic;
pub mod cancel;
pub mod hardware;
pub mod model;
pub mod training;
