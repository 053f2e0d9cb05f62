//! What the parts of a model cost one GPU: from kernels and links up to layers and the model's two ends.

mod adapters;
pub mod held;
pub mod kernels;
mod layer_memory;
pub mod layer_time;
pub mod needs;
pub mod network;
pub mod part;
pub mod replicas;
pub mod slice;
pub mod states;
