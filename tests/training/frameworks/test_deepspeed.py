"""What the export for DeepSpeed says, and what it refuses. `tests/heavy/exports` has DeepSpeed read it."""

import json
import re

import pytest

import loadmaster as lm


def export(**options):
    job = {"seq_len": 2048, "global_batch": 64, "framework": "deepspeed", "micro_batch": 2}
    return lm.plan_training("llama-3.2-1b", "8xH100", **job, **options).export()


def config(text):
    return json.loads(re.search(r"\.json[^\n]* <<'EOF'\n(.*?)\nEOF", text, re.DOTALL)[1])


def test_the_json_has_the_batch_the_formats_and_buffers_of_a_layers_size():
    layer = 60_821_632
    assert config(export(zero=3)) == {
        "train_batch_size": 64,
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 4,
        "bf16": {"enabled": True},
        "fp16": {"enabled": False},
        "data_types": {"grad_accum_dtype": "bf16"},
        "communication_data_type": "bf16",
        "zero_optimization": {
            "stage": 3,
            "overlap_comm": True,
            "reduce_scatter": True,
            "contiguous_gradients": True,
            "reduce_bucket_size": layer // 2,
            "stage3_prefetch_bucket_size": layer,
            "stage3_max_live_parameters": 2 * layer,
            "stage3_max_reuse_distance": 2 * layer,
            "stage3_gather_16bit_weights_on_model_save": True,
        },
    }


def test_the_program_has_what_the_json_cannot_say():
    text = export(zero=2, recompute="full", attention="flash3")
    for piece in ("activation_checkpointing=True", "use_reentrant=True", '"flash_attention_3"', "torch.bfloat16"):
        assert piece in text


def test_overlap_can_be_turned_off():
    stated = config(export(zero=3, overlap=False))["zero_optimization"]
    assert (stated["overlap_comm"], stated["stage3_prefetch_bucket_size"]) == (False, 0)


def test_without_zero_nothing_overlaps():
    assert config(export(zero=0))["zero_optimization"] == {"stage": 0}
    job = {"layout": lm.Layout(zero=0), "seq_len": 2048, "global_batch": 64, "framework": "deepspeed"}
    usual, exposed = (lm.estimate_training("llama-3.2-1b", "8xH100", **job, overlap=on) for on in (True, False))
    assert usual.time.dp_s == exposed.time.dp_s > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zero": 0, "grad_precision": "fp32"}, "rule zero-stage"),
        ({"zero": 0, "precision": "fp8"}, "no precision fp8"),
        ({"zero": 1, "loss": "fused"}, "no fused loss"),
    ],
)
def test_what_it_cannot_run_is_refused(options, message):
    with pytest.raises(lm.InputError, match=message):
        export(**options)
