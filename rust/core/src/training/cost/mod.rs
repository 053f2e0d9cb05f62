//! What the parts of a model cost one GPU: from kernels and links up to layers and the model's two ends.
//!
//! Fine-tuning changes these terms:
//!
//! - **A frozen weight.** Memory: two bytes, or one in Megatron's fp8, and no gradient or state. Its product keeps no
//!   input. Time: one product backward, not two. No traffic unless it is sharded.
//! - **A layer before all that is trained.** Memory: keeps nothing. Time: no backward pass, and no recomputation.
//! - **An adapter.** Memory: a trained weight; in fp32 under transformers, so without a master copy. It keeps its
//!   module's input and one tensor of its rank. Time: its arithmetic, and the memory traffic of four kernels.
//! - **An adapter on routed experts.** Memory: also a merged copy of those experts. Time: the merging, and a whole
//!   gradient for the copy.
//! - **`nf4`, `int8`.** Memory: 4.13 bits a weight, or 8 and a scale for each output. An `int8` product keeps its
//!   input. Time: the matrix is written out in 16 bits for each pass; forward, `int8` quantizes the input instead.
//!   Arithmetic is at the 16-bit rate.
//! - **Moments.** Memory: 8 bytes for `adamw`, 2.03 for `adamw-8bit` (8 in the embedding), 4 for `sgd` and `muon`,
//!   and 4 for each row and column for `adafactor`. Time: their traffic, and Muon's five Newton-Schulz steps.
//! - **`offload`.** Memory: `host_bytes` has the optimizer, fp32 gradients, sharded gradients from ZeRO-2, and with
//!   `parameters` the weights. Time: all in `optimizer_s`: copies at 80% of the link, and 0.3 s of Adam for each
//!   billion parameters of a node. Both are allowances. From ZeRO-2, every micro-batch waits for its gradients to
//!   cross twice.
//! - **`activation_offload`.** Memory: activations move to `host_bytes`: in Megatron, those of attention and routed
//!   experts. Time: the copies that outlast the layers' work, in `optimizer_s`.

mod adapters;
pub mod block;
pub mod generation;
pub mod kernels;
mod layer_memory;
pub mod layer_time;
pub mod local_shape;
pub mod memory;
pub mod network;
pub mod replicas;
pub mod states;
pub mod totals;
pub mod weights;
