"""The files in `tests/saved` stand for those that people keep: they must open, and must never be edited."""

import json
from pathlib import Path

import pytest
from ruamel.yaml import YAML

import loadmaster as lm

GIB = 2**30
SAVED = Path(__file__).parents[1] / "saved"
CHECKPOINT, MACHINE = SAVED / "inputs/checkpoint-1.json", SAVED / "inputs/machine-1.yaml"


def assert_holds(loaded, saved):
    """A later version may have more fields."""
    if isinstance(saved, dict):
        for name, value in saved.items():
            assert_holds(loaded[name], value)
    elif isinstance(saved, list):
        for pair in zip(loaded, saved, strict=True):
            assert_holds(*pair)
    else:
        assert loaded == saved


def test_a_checkpoint_and_a_detected_machine_open_whole_and_plan():
    plan = lm.plan_placement(CHECKPOINT, MACHINE)
    assert_holds(plan.checkpoint.to_dict(), json.loads(CHECKPOINT.read_bytes()))
    assert_holds(plan.machine.to_dict(), YAML(typ="safe", pure=True).load(MACHINE))
    assert plan.command[:3] == ("llama-server", "-m", "/models/toy.gguf")
    assert plan.environment() == {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": "2,0"}


def test_a_typed_machine_keeps_its_meaning():
    machine = lm.plan_placement(CHECKPOINT, SAVED / "inputs/machine-1-typed.yaml").machine
    own = {"index": 3, "vendor": "nvidia", "total_bytes": 48e9, "free_bytes": 40e9, "memory_bytes_per_s": 800e9}
    expected = {
        **{"os": "windows", "cpu": "Ryzen 9 7950X", "cores": 16, "sockets": 1},
        **{"ram_bytes": 128 * GIB, "available_bytes": 120 * GIB, "ram_bytes_per_s": 70e9},
        **{"disk_free_bytes": 1.5e12, "disk_bytes_per_s": 6e9, "environment": {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}},
        "gpus": [{"index": 0, "name": "RTX 4090"}, {"index": 1, "name": "RTX 4090"}, own | {"unified": False}],
    }
    assert_holds(machine.to_dict(), expected)


@pytest.mark.parametrize("name", ["usage-1.csv", "usage-1.coli_usage"])
def test_a_usage_profile_keeps_its_meaning(name):
    usage = lm.plan_placement(CHECKPOINT, MACHINE, usage=SAVED / "inputs" / name).usage
    shares = [{expert: share for expert, share in enumerate(layer) if share} for layer in usage]
    assert shares == [{0: 0.6, 5: 0.2, 31: 0.2}, {2: 0.75, 3: 0.25}]


@pytest.mark.parametrize("name", ["placement-1.json", "placement-1-colibri.json"])
def test_a_plan_still_exports_its_settings_and_can_be_planned_again(name):
    plan = lm.load_plan(SAVED / name)
    assert all(setting.name in plan.export() and (setting.value or "") in plan.export() for setting in plan.settings)
    choices = {name: getattr(plan, name) for name in ("engine", "context", "kv_type", "policy", "usage")}
    again = lm.plan_placement(plan.checkpoint, plan.machine, **choices)
    assert sum(tier.weight_bytes for tier in again.tiers.values()) == plan.checkpoint.model_bytes


def test_a_table_of_quantizations_can_be_made_again():
    table = lm.load_plan(SAVED / "quantizations-1.json")
    again = lm.compare_quantizations(table.model, table.machine, engine=table.engine, context=table.context)
    assert {row.quantization for row in again.rows} >= {row.quantization for row in table.rows}
