"""Descriptions come back as they were saved, and files as users first typed them keep their meaning."""

from pathlib import Path

import pytest

import loadmaster as lm

KEPT = Path(__file__).parent / "saved/inputs"


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        (lm.Model, "qwen3-vl-8b"),
        (lm.Cluster, KEPT / "cluster-1.yaml"),
        (lm.Workflow, "podcast"),
        (lm.Machine, KEPT / "machine-1-typed.yaml"),
        (lm.Checkpoint, KEPT / "checkpoint-1.json"),
    ],
)
def test_each_description_is_saved_and_loaded_alike(kind, source, tmp_path):
    description = kind.load(source)
    description.save(tmp_path / "saved.json")
    assert kind.load(tmp_path / "saved.json") == kind.from_dict(description.to_dict()) == description


def test_a_checkpoint_is_not_saved_under_a_name_that_would_not_open(tmp_path):
    with pytest.raises(lm.InputError, match=r"must end in \.json"):
        lm.Checkpoint.load(KEPT / "checkpoint-1.json").save(tmp_path / "model.gguf")
    assert not list(tmp_path.iterdir())


def test_a_cluster():
    stock, capped, own = lm.Cluster.load(KEPT / "cluster-1.yaml").groups
    assert (stock.count, stock.gpu.nic_bytes_per_s, stock.price_per_gpu_hour) == (32, 25e9, 2.5)
    assert (capped.gpu.name, capped.gpu.matmul_flops, capped.gpu.power_w) == ("H100-450W", 620e12, 450)
    assert (capped.gpu.gpus_per_node, capped.gpu.scale_up_domain) == (4, 4)
    assert (own.gpu.memory_bytes, own.gpu.peak_flops, own.gpu.fp8_flops) == (120 * 2**30, 1.2e15, 2e15)
    assert (own.gpu.scale_up_bytes_per_s, own.gpu.full_mesh, own.gpu.nic_bytes_per_s) == (300e9, True, 50e9)


def test_a_table_of_runs():
    named, shaped = lm.predict_runs(KEPT / "runs-1.csv").runs
    assert (named.layout.dp, named.layout.tp, named.layout.recompute, named.ran) == (2, 8, "selective", True)
    assert named.step_s / (1 + named.step_error) == pytest.approx(14.5)
    assert named.peak_gib / (1 + named.peak_error) == pytest.approx(61.2)
    assert (shaped.source, shaped.global_batch, shaped.layout.zero, shaped.ran) == ("ours", 32, 3, False)


def test_a_histogram_of_lengths():
    assert lm.load_lengths(KEPT / "lengths-1.csv").tolist() == [17, 17, 512, 8192, 8192, 8192]
