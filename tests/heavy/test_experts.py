"""Expert placements, through the code of the engines that use them."""

import engines


def vllm_flags(arguments):
    return engines.vllm_parser().parse_args(arguments).eplb_config.initial_placement


def sglang_flags(arguments):
    return engines.sglang_parser().parse_args(["--model-path", "model", *arguments]).init_expert_location


def test_vllm_takes_a_placement(offline):
    assert offline("vllm", vllm_flags, ["--enable-eplb", "--eplb-config", '{"initial_placement": "a.npz"}']) == "a.npz"


def test_sglang_takes_a_placement(offline):
    assert offline("sglang", sglang_flags, ["--init-expert-location", "a.json"]) == "a.json"
