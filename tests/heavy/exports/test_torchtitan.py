"""torchtitan parses each export, builds our model from it, and spreads it as the layout says."""

from itertools import accumulate, chain

import pytest

import loadmaster as lm
from loadmaster.models.sources import builtin_config
from loadmaster.training.frameworks.torchtitan import flavors

VARIABLES = {"HF_ASSETS": ".", "DATASET": "c4", "LEARNING_RATE": "3e-4"}
SCHEDULES = {"1f1b": "Schedule1F1B", "interleaved": "ScheduleInterleaved1F1B", "gpipe": "ScheduleGPipe"}
V_SCHEDULES = {"zbv": "ScheduleZBVZeroBubble", "dualpipev": "ScheduleDualPipeV"}
RECOMPUTE = {"none": "NoneType", "selective": "SelectiveAC.Config", "full": "FullAC.Config"}
SMALL = {"hidden_size": 256, "num_hidden_layers": 6, "intermediate_size": 512, "vocab_size": 1024}
SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 4}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
LATENT = {"q_lora_rank": 96, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
LLAMA = SMALL | {"model_type": "llama"}
QWEN_MOE = SMALL | EXPERTS | {"model_type": "qwen3_moe", "head_dim": 64}
GPT_OSS = SMALL | EXPERTS | {"model_type": "gpt_oss", "num_attention_heads": 64, "num_key_value_heads": 8}
DEEPSEEK = SMALL | EXPERTS | LATENT | {"model_type": "deepseek_v3", "num_key_value_heads": 8}
DEEPSEEK |= {"n_shared_experts": 2, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1}


def plan(model, gpus, seq_len=4096, batch=256, gpu="H100", **options):
    return lm.plan_training(
        model, f"{gpus}x{gpu}", seq_len=seq_len, global_batch=batch, framework="torchtitan", **options
    )


def top(model, *clusters):
    plans = {gpus: plan(model, gpus, top=2) for gpus in clusters}
    return {f"{model} on {gpus} #{i}": (plans[gpus], i) for gpus in clusters for i in range(2)}


TOP = top("llama-3.1-8b", 8, 32) | top("qwen3-0.6b", 2, 16) | top("qwen3-30b-a3b", 32, 128)
PINNED = {
    "empty ends": plan(LLAMA, 8, pp=2, vpp=2, tp=2, layer_counts=[[0, 4], [2, 0]], recompute="selective"),
    "gpipe": plan(LLAMA, 8, pp=4, cp=2, schedule="gpipe", layer_counts=[1, 2, 2, 1], zero=3, micro_batch=2),
    "replicated": plan(LLAMA | {"tie_word_embeddings": True}, 4, zero=0, tp=2, cp=1, sequence_parallel=False),
    "one GPU": plan(SMALL | {"model_type": "qwen3", "head_dim": 64}, 1, loss="plain", tokens="1B"),
    "fp32": plan(SMALL | {"model_type": "mistral", "sliding_window": None}, 2, precision="fp32"),
    "hybrid": plan(QWEN_MOE, 16, dp=8, dp_shard=4, tp=2, ep=4, zero=3, recompute="full"),
    "split experts": plan(QWEN_MOE, 8, dp=2, tp=2, pp=2, vpp=1, ep=1),
    "fp8": plan(QWEN_MOE, 8, pp=1, ep=2, precision="fp8", attention="flash3", cp=1),
    "long rows": plan(DEEPSEEK, 8, seq_len=32768, cp=2, pp=2, ep=2, attention="flash3"),
    "mtp": plan(DEEPSEEK, 8, pp=1, cp=1, loss="plain"),
    "mxfp8": plan(QWEN_MOE, 8, gpu="GB200", precision="fp8", pp=2, ep=2, tp=2, cp=1, micro_batch=2),
    "nvfp4": plan(LLAMA, 8, gpu="B200", precision="nvfp4", tp=1),
    "graphs": plan(LLAMA, 8, cuda_graphs="full", state_precision="bf16"),
    "alltoall": plan(QWEN_MOE, 8, ep=4, dispatcher="alltoall"),
    "delta": plan("qwen3.5-35b-a3b", 32, gpu="B200", precision="fp8", pp=2, tp=2, ep=4, top=1),
    "zbv": plan(LLAMA, 8, schedule="zbv", pp=2, tp=2, micro_batch=2, layer_counts=[[1, 3], [0, 2]]),
    "dualpipev": plan(QWEN_MOE, 8, batch=16, schedule="dualpipev", pp=2, tp=1, ep=2, micro_batch=1, attention="flash3"),
    "windows": plan(GPT_OSS, 8, pp=2, ep=2),
}
SPREAD = TOP | {name: (pinned, 0) for name, pinned in PINNED.items()}
# These are only built, as they would take long to spread.
BUILT = {name: (plan(name, 256), 0) for name in ("mistral-7b", "gpt-oss-20b")}
BUILT |= {name: (plan(name, 1024, batch=4096, top=1, cp=1, pp=8), 0) for name in ("deepseek-v3", "kimi-k2")}
QWEN3_5 = {
    "9B": (
        "27b",
        {"hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 12288, "num_attention_heads": 16},
        32,
    ),
    "27B": ("27b", {}, 48),
    "122B-A10B": (
        "397b-a17b",
        {"hidden_size": 3072, "num_hidden_layers": 48, "num_experts": 256, "num_experts_per_tok": 8},
        64,
    ),
    "397B-A17B": ("397b-a17b", {}, 64),
}
for flavour, (nearest, sizes, value_heads) in QWEN3_5.items():
    config = builtin_config(f"qwen3.5-{nearest}")
    text = config["text_config"] | sizes | {"linear_num_value_heads": value_heads, "layer_types": None}
    vision = config["vision_config"] | {"out_hidden_size": text["hidden_size"]}
    BUILT[flavour] = (plan(config | {"text_config": text, "vision_config": vision}, 256, top=1, pp=1), 0)
BUILT["deepep"] = (plan(QWEN_MOE, 8, ep=4, dispatcher="deepep"), 0)
BUILT["deepep without ep"] = (plan(QWEN_MOE, 8, ep=1, dispatcher="deepep"), 0)

FIELDS = {
    **{"n_layers": "num_hidden_layers", "dim": "hidden_size", "n_heads": "num_attention_heads"},
    **{"n_kv_heads": "num_key_value_heads", "hidden_dim": "intermediate_size", "dense_hidden_dim": "intermediate_size"},
    **{
        "moe_hidden_dim": "moe_intermediate_size",
        "top_k": "num_experts_per_tok",
        "router_top_k": "num_experts_per_tok",
    },
    **{"n_dense_layers": "first_k_dense_replace", "num_shared_experts": "n_shared_experts"},
}
FAMILIES = {
    "llama": flavors.LLAMA,
    "qwen3": flavors.QWEN,
    "qwen3_moe": flavors.QWEN_EXPERTS,
    "deepseek_v3": flavors.DEEPSEEK,
    "gpt_oss": flavors.GPT_OSS,
}


def as_config(family, builder, row):
    vocab, tied, *sizes = row
    config = {"model_type": family, "vocab_size": vocab, "tie_word_embeddings": tied}
    config |= {"num_attention_heads": 64, "intermediate_size": 1}
    config |= {FIELDS.get(name, name): size for name, size in zip(builder.arguments.split(), sizes, strict=True)}
    return config | ({"q_lora_rank": None} if config.get("q_lora_rank") == 0 else {})


FLAVOURS = {
    f"{family} {name}": (plan(as_config(family, builder, row), 256, top=1, pp=1, recompute="full"), 0)
    for family, builder in FAMILIES.items()
    for name, row in builder.flavors.items()
}
ALL = SPREAD | BUILT | FLAVOURS
SPOILT = {
    "must divide n_kv_heads": ("replicated", ("n_kv_heads=4", "n_kv_heads=1")),
    "Invalid parallel dims": ("hybrid", ("data_parallel_shard_degree=4", "data_parallel_shard_degree=2")),
    "CUDA graphs do not support pipeline": ("gpipe", ("disable_cuda_graphs=True", "disable_cuda_graphs=False")),
    "padding (TorchAOTokenDispatcher": ("mxfp8", ('"hybridep"', '"deepep"')),
    "without CPU synchronization": ("hybrid", ("disable_cuda_graphs=True", "disable_cuda_graphs=False")),
    "assume 2 stages per rank": ("zbv", ('"layers.1", "layers.2", ', '"layers.1"], ["layers.2"], [')),
    "at least as many microbatches": ("dualpipev", ("microbatch_size=1", "microbatch_size=2")),
    "matched no parameters": ("empty ends", ('["norm", "lm_head"]', "[]")),
}


def last_rank(case):
    return case | {"spread": True, "rank": case["world"] - 1}


@pytest.fixture(scope="module")
def reports(exports):
    cases = {name: exports.case(*ALL[name], **VARIABLES) for name in ALL}
    cases |= {name: last_rank(cases[name]) for name in SPREAD}
    cases |= {why: last_rank(exports.case(PINNED[of], edit=edit, **VARIABLES)) for why, (of, edit) in SPOILT.items()}
    cases["passed on"] = exports.case(PINNED["gpipe"], arguments=["--training.steps", "7"], **VARIABLES)
    return exports.run("titan", cases, "torchtitan")


def accepted(reports, name):
    assert "error" not in reports[name], reports[name]["error"]
    return reports[name]


@pytest.mark.parametrize("name", ALL)
def test_it_parses_the_layout_and_builds_our_model(reports, name):
    (planned, candidate), report = ALL[name], accepted(reports, name)
    layout, training, parallelism = (
        planned.candidates[candidate].layout,
        *map(report["config"].get, ["training", "parallelism"]),
    )
    assert report["parameters"] == planned.model.parameters
    degrees = {"tensor": layout.tp, "context": layout.cp, "pipeline": layout.pp, "expert": layout.ep}
    assert {kind: parallelism[f"{kind}_parallel_degree"] for kind in degrees} == degrees
    assert parallelism["data_parallel_shard_degree"] == layout.dp_shard
    assert parallelism["enable_sequence_parallel"] == layout.sequence_parallel
    assert (training["seq_len"], training["global_batch_size"]) == (planned.seq_len, planned.global_batch)
    assert report["recompute"] == RECOMPUTE[layout.recompute]
    assert report["config"]["loss"].get("num_chunks") == (8 if planned.settings.loss == "chunked" else None)
    assert report["config"]["compile"]["enable"] == (layout.schedule not in V_SCHEDULES)
    if layout.pp > 1:  # torchtitan drops a layer that no slot names, and ignores a name that is no module.
        named = list(chain.from_iterable(parallelism["module_fqns_per_model_part"]))
        layers = [module for module in report["modules"] if module.startswith("layers.")]
        assert named == [*["vision_encoder"] * bool(planned.model.vision), "tok_embeddings", *layers, "norm", "lm_head"]
        assert set(named) <= set(report["modules"])


@pytest.mark.parametrize("name", SPREAD)
def test_the_last_rank_gets_what_was_priced(reports, name):
    (planned, candidate), report = SPREAD[name], accepted(reports, name)
    layout, local_batch = planned.candidates[candidate].layout, report["config"]["training"]["local_batch_size"]
    rows, own_slots = layout.layer_counts, range(layout.pp - 1, layout.pp * layout.vpp, layout.pp)
    if layout.schedule in V_SCHEDULES:
        rows, own_slots = (rows[0], rows[1][::-1]), (layout.pp - 1, layout.pp)
        assert list(map(len, report["own_layers"])) == [row[-1] for row in layout.layer_counts]
        assert "VarlenAttention" in report["kinds"]
    ends = [0, *accumulate(chain.from_iterable(rows))]
    assert report["own_layers"] == [list(range(ends[slot], ends[slot + 1])) for slot in own_slots]
    assert local_batch == layout.micro_batch * report["pipelined_micro_batches"]
    if layout.pp > 1:
        assert report["schedule"] == (SCHEDULES | V_SCHEDULES)[layout.schedule]
        assert local_batch * layout.dp == planned.global_batch
    assert set(report["recomputed"]) <= {layout.recompute != "none"}
    assert set(report["reshards"]) <= {layout.zero == 3 and layout.pp == 1}


@pytest.mark.parametrize("name", FLAVOURS)
def test_a_flavour_is_used_by_name(reports, name):
    assert accepted(reports, name)["flavour"] == name.split()[1]


def test_settings_reach_the_model(reports):
    assert {"Float8Linear", "Float8GroupedExperts", "VarlenAttention"} <= set(accepted(reports, "fp8")["kinds"])
    assert "FlexAttention" in accepted(reports, "hybrid")["kinds"]
    assert accepted(reports, "deepep")["dispatcher"] == "DeepEPTokenDispatcher.Config"
    assert accepted(reports, "alltoall")["dispatcher"] == "AllToAllTokenDispatcher.Config"
    blocks = accepted(reports, "mxfp8")
    assert {"MXFP8Linear", "MXFP8GroupedExperts"} <= set(blocks["kinds"])
    assert (blocks["dispatcher"], blocks["buffered_tokens"]) == ("HybridEPTokenDispatcher.Config", [4096])
    assert "NVFP4Linear" in accepted(reports, "nvfp4")["kinds"]
    training = accepted(reports, "graphs")["config"]["training"]
    assert (training["disable_cuda_graphs"], training["dtype"]) == (False, "bfloat16")
    assert [accepted(reports, name)["mtp_layers"] for name in ("mtp", "long rows")] == [1, 0]
    assert accepted(reports, "fp32")["config"]["training"]["mixed_precision_param"] == "float32"
    assert accepted(reports, "one GPU")["config"]["training"]["steps"] == 954
    assert accepted(reports, "passed on")["config"]["training"]["steps"] == 7


@pytest.mark.parametrize(
    ("name", "design"),
    [
        ("llama-3.1-8b on 8 #0", {"theta": 500_000, "scaling": "llama", "eps": [1e-5], "routing": None}),
        ("mistral-7b", {"theta": 1_000_000, "scaling": "none", "eps": [1e-5], "routing": None}),
        ("deepseek-v3", {"theta": 10_000, "scaling": "yarn", "eps": [1e-6], "routing": [2.5, 8]}),
        ("kimi-k2", {"theta": 50_000, "scaling": "yarn", "eps": [1e-6], "routing": [2.827, None]}),
    ],
)
def test_the_model_keeps_the_constants_of_its_own_config(reports, name, design):
    assert accepted(reports, name)["design"] == design


def test_a_step_in_a_v_gives_the_gradients_of_1f1b_unless_its_loss_is_chunked(exports):
    job = {"seq_len": 32, "batch": 4, "pp": 2, "micro_batch": 1, "zero": 2, "recompute": "none", "attention": "flash3"}
    plans = {name: plan(LLAMA, 2, **job, schedule=name, loss="plain") for name in ("1f1b", *V_SCHEDULES)}
    plain = "loss=CrossEntropyLoss.Config(global_vocab_size=1024)"
    chunked = f'loss=__import__("torchtitan").components.loss.ChunkedLossWrapper.Config(loss_fn={plain[5:]})'
    edits = {"1f1b": ("enable=True", "enable=False")}
    cases = {name: exports.case(plans[name], edit=edits.get(name), **VARIABLES) for name in plans}
    cases["chunked"] = exports.case(plans["zbv"], edit=(plain, chunked), **VARIABLES)
    reports = exports.run("titan", {name: cases[name] | {"spread": True, "real": True} for name in cases}, "torchtitan")
    usual, *others, spoilt = (accepted(reports, name)["gradients"] for name in cases)
    assert others == [pytest.approx(usual, rel=0.02)] * 2
    assert (spoilt["norm.weight"], min(usual.values()) > 0) == (0, True)


@pytest.mark.parametrize("why", SPOILT)
def test_it_refuses_a_spoilt_export(reports, why):
    assert why in reports[why]["error"]
