//! Small jobs for tests.

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use serde_json::{Value, json};

use crate::model::Module::{
    self, Down, ExpertsDown, ExpertsUp, Gate, Output, Query, Router, Up, Value as Values,
};
use crate::training::spec::job::Job;
use crate::training::spec::method::{Method, PostTraining, VllmMode};
use crate::training::spec::tuning::{Frozen, Offload, Optimizer, Quantization, StatePrecision, Tuning};

const MODULES: [Module; 9] = [Query, Values, Output, Gate, Up, Down, Router, ExpertsUp, ExpertsDown];

/// Twelve layers of width 1,024 on H100s, under rules that allow nearly everything. With `sparse`, all
/// but the first two layers have eight experts.
pub fn job(gpus: u64, sparse: bool) -> Job {
    let attention = json!({"heads": 12, "kv_heads": 2, "head_dim": 128, "value_dim": 128, "qk_norm": false});
    let layer = |mlp_width: u64, experts: Value| json!({"attention": attention, "mlp_width": mlp_width, "gated": true, "experts": experts, "norms": 2, "vector_parameters": 2048});
    let mut kinds = vec![layer(6144, Value::Null)];
    kinds.extend(sparse.then(|| layer(768, json!({"count": 8, "top_k": 2, "width": 1536, "bias": false}))));
    let order: Vec<usize> = (0..12).map(|index| usize::from(sparse && index >= 2)).collect();
    let shipped: Value =
        serde_json::from_str(include_str!("../../../../python/loadmaster/data/constants.json")).unwrap();
    let constants: Value = shipped["constants"]
        .as_object()
        .unwrap()
        .iter()
        .map(|(name, constant)| (name.clone(), constant["value"].clone()))
        .collect();
    let model = json!({
        "hidden": 1024, "vocab": 32000, "tied": false, "learned_positions": 0, "dropout": false,
        "other_parameters": 1024, "layer_kinds": kinds, "layer_order": order, "mtp_layers": 0,
    });
    let gpu = json!({
        "architecture": "hopper", "memory_bytes": 80_u64 << 30, "peak_flops": 989e12, "fp8_flops": 1979e12, "fp4_flops": 3958e12,
        "memory_bytes_per_s": 3.35e12, "gpus_per_node": 8, "scale_up_domain": 8, "scale_up_bytes_per_s": 450e9,
        "full_mesh": false, "nic_bytes_per_s": 50e9, "host_memory_bytes": 2_u64 << 40,
    });
    let runtime = json!({
        "precision": "bf16", "attention": "flash3", "loss": "fused", "grad_precision": "fp32",
        "dispatcher": "alltoall", "grouped_experts": true, "selective": "modules", "fused_norm": true, "fused_pointwise": true,
        "cast_on_gather": false, "stops_recompute_early": false, "holds_gathered_inputs": false,
        "gathers_logits": false, "all_reduces_gradients": false, "scatters_messages": false, "upcasts_logits": false, "spares_further_predictions": true, "always_sums_replicas": false,
        "overlap_dp": true, "overlap_tp": true, "overlap_cp": true, "overlap_ep": false, "overlap_pp": true,
    });
    let constraints = json!({
        "tensor": true, "sequence": true, "context": true, "expert": true,
        "schedules": ["1f1b", "interleaved", "gpipe", "zbv", "dualpipev"], "zero": [1, 0, 2, 3], "zero_with_pipeline": 3,
        "zero_with_tensor": 3, "hybrid_from_zero": 2, "replicates_with_tensor": true,
        "recompute": ["none", "selective", "full"], "recompute_counts": "per-virtual-stage", "copies_kv_heads": true,
        "free_expert_tp": true, "experts_within_shards": false, "experts_need_sequence": false,
        "tied_with_pipeline": true, "two_stages_need_overlap": true, "least_micro_batches": "one", "rounds": "of-stages",
        "tensor_with_context": true, "splits_experts": true, "experts_over_context": true, "virtual_stages_for_the_ends": true, "stage_split": "free", "vocab_multiple": 128,
        "splits_whole_vocab": false, "loss_pieces": 1, "dispatcher_ranks": [2, 8], "graphs_only_whole_experts": true,
    });
    serde_json::from_value(json!({
        "model": model, "gpu": gpu, "gpus": gpus, "seq_len": 6144, "global_batch": 24, "image_patches": 0,
        "card_bytes": 8e9,
        "runtime": runtime, "constraints": constraints, "constants": constants,
    }))
    .unwrap()
}

/// The job with a mixer of every sort, layers of one part, and latent experts where it has any.
pub fn hybrid(mut job: Job) -> Job {
    let recurrent = |kind: &str, key_heads: u64| json!({"kind": kind, "heads": 24, "key_heads": key_heads, "key_dim": 128, "value_dim": 64, "taps": 4, "rank": 0});
    let attention = json!({"heads": 12, "kv_heads": 2, "head_dim": 128, "value_dim": 128, "qk_norm": true, "top_k": 512, "output_gate": "with-queries"});
    let experts = job
        .has_experts()
        .then(|| json!({"count": 8, "top_k": 2, "width": 1536, "bias": false, "latent_width": 512}));
    let mut kinds = [
        json!({"recurrent": recurrent("gated-delta", 12), "mlp_width": 3072}),
        json!({"recurrent": recurrent("mamba2", 2), "mlp_width": 0}),
        json!({"experts": experts, "mlp_width": 768}),
        json!({"attention": attention, "mlp_width": 0, "indexer_width": 64, "indexer_heads": 4}),
    ];
    for kind in &mut kinds {
        (kind["gated"], kind["norms"], kind["vector_parameters"]) = (json!(true), json!(1), json!(2048));
    }
    job.model = serde_json::from_value(json!({
        "hidden": 1024, "vocab": 32000, "tied": false, "learned_positions": 0, "dropout": false, "other_parameters": 1024,
        "layer_kinds": kinds, "layer_order": [0, 1, 2, 1, 3, 2, 0, 1, 2, 3, 1, 2], "mtp_layers": 0, "mtp_block": [kinds[3], kinds[2]],
    }))
    .unwrap();
    job
}

prop_compose! {
    /// Any way to fine-tune those twelve layers, and as often none.
    pub fn tunings()(
        is_plain in any::<bool>(),
        lora_rank in select(vec![0_u64, 0, 8, 256]),
        modules in subsequence(MODULES.to_vec(), 1..=MODULES.len()),
        quantization in select(vec![Quantization::Working, Quantization::Int8, Quantization::Nf4]),
        [embeddings, head, vision] in any::<[bool; 3]>(),
        freeze_layers in select(vec![0_usize, 0, 1, 7, 11]),
        optimizer in select(vec![Optimizer::Adamw, Optimizer::Adamw8bit, Optimizer::Sgd, Optimizer::Adafactor, Optimizer::Muon]),
        offload in select(vec![Offload::None, Offload::None, Offload::Optimizer, Offload::Parameters]),
        state_precision in select(vec![StatePrecision::Mixed, StatePrecision::Bf16, StatePrecision::Fp32]),
        activation_offload in prop::bool::weighted(0.3),
    ) -> Tuning {
        let tuning = Tuning {
            lora_rank,
            lora_modules: modules.into(),
            quantization: if lora_rank > 0 { quantization } else { Quantization::Working },
            freeze: Frozen { embeddings, head, vision },
            freeze_layers,
            optimizer,
            state_precision,
            offload,
            activation_offload,
            host_link_bytes_per_s: Some(32e9),
        };
        if is_plain { Tuning::default() } else { tuning }
    }
}

prop_compose! {
    /// Any method, and as often the plain one.
    pub fn methods()(
        method in select(vec![Method::Sft, Method::Sft, Method::Dpo, Method::Grpo]),
        reference in any::<bool>(),
        iterations in 1..3_u64,
        vllm_share in select(vec![None, Some(0.0), Some(0.6)]),
        vllm_mode in select(vec![VllmMode::Colocate, VllmMode::Sleep, VllmMode::Server]),
    ) -> PostTraining {
        let reference = reference && method != Method::Sft;
        let iterations = if method == Method::Grpo { iterations } else { 1 };
        PostTraining { method, reference, generations: 2, completion_len: 32, iterations, vllm_share, vllm_mode }
    }
}

/// The job with that tuning, and with kinds of their own for its frozen layers.
pub fn tuned(mut job: Job, tuning: Tuning) -> Job {
    let model = &mut job.model;
    if tuning.freeze_layers > 0 {
        let kinds = model.layer_kinds.len();
        model.layer_kinds.extend_from_within(..);
        model.layer_order[..tuning.freeze_layers].iter_mut().for_each(|kind| *kind += kinds);
    }
    job.runtime.tuning = tuning;
    job
}
