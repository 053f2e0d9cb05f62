"""Past each limit of inference, experts and context groups, the refusal names it, under a cap on memory."""

import zipfile

from processes import assert_refused, linux_only

pytestmark = linux_only

INFERENCE = """
import itertools

def plan(gpu="H100", **options):
    return lm.plan_inference("llama-3.1-8b", gpu, **dict(input_tokens=9, output_tokens=9, request_rate=1) | options)

def estimate(replica={}, **load):
    return lm.estimate_inference("llama-3.1-8b", "H100", lm.Replica(**replica), input_tokens=9, output_tokens=9, **load)

def types(count):
    return [{"base": "H100", "name": f"g{number}"} for number in range(count)]
"""
BALANCING = """
import itertools

def place(loads=((1, 2),), **options):
    return lm.place_experts(loads, **dict(gpus=1, slots=2) | options)
"""


def test_inference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "many.csv").write_text("input_tokens,count\n" + "9,2000000000\n" * 2)
    (tmp_path / "long.csv").write_text("input_tokens\n100000000\n")
    cases = {
        "plan(types(65))": "to 64 types of GPU",
        "plan(types(1000))": "to 64 types of GPU",
        "plan(itertools.repeat('H100'))": "at most 4,096 values",
        "plan(prices=dict.fromkeys(map(str, range(10**6)), 1))": "at most 64",
        "plan(request_rate=1e8)": "at most 1e+07",
        "plan(input_tokens=2**26 + 1)": "at most 6.71089e+07",
        "plan(input_tokens='long.csv')": "to 67,108,864",
        "plan(input_tokens='many.csv')": "more than 2,147,483,647 samples",
        "plan(input_tokens=np.broadcast_to(9, 2**30))": "memory",
        "plan(input_tokens=np.broadcast_to(9, 2**40))": "at most 2,147,483,647",
        "plan(output_tokens=range(1, 2**40))": "at most 2,147,483,647",
        "plan(output_tokens=itertools.repeat(9))": "10,000,000",
        "plan(tp=range(1, 200), pp=range(1, 80))": "at most 10,000 are tried",
        "plan(max_sequences=itertools.count(1))": "at most 4,096 values",
        "plan(dp=1025)": "at most 1,024",
        "plan(top=1001)": "at most 1,000",
        "estimate(concurrency=10**9 + 1)": "at most 1,000,000,000",
        "estimate(requests=10**9 + 1)": "at most 1,000,000,000",
        "estimate({'max_sequences': 2**20 + 1}, requests=1)": "at most 1,048,576",
        "estimate({'max_batch_tokens': 2**26 + 1}, requests=1)": "at most 67,108,864",
    }
    assert_refused(cases, setup=INFERENCE)


def test_experts_and_context_groups(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wide = "layer," + ",".join(map(str, range(4096))) + "\n"
    (tmp_path / "wide.csv").write_text(wide + "".join(f"{layer}{',1' * 4096}\n" for layer in range(129)))
    (tmp_path / "wider.csv").write_text("layer," + ",".join(map(str, range(200_000))) + "\n0" + ",1" * 200_000)
    entries = (f"{layer},{expert},1\n" for layer in range(1000) for expert in range(1000))
    (tmp_path / "long.csv").write_text("layer,expert,count\n" + "".join(entries))
    (tmp_path / "far.csv").write_text("layer,expert,count\n" + "".join(f"{layer},4095,1\n" for layer in range(4096)))
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("counts.npy", bytes(2**28 + 1))
    cases = {
        "place(slots=4097)": "at most 4,096",
        "place(gpus=4097)": "at most 4,096",
        "place(nodes=257)": "at most 256",
        "place(np.ones((129, 2)), slots=4096)": "more than 524,288 in all",
        "place(np.ones((4097, 2)))": "at most 4,096 layers",
        "place(np.broadcast_to(1, (2**20, 2**20)))": "524,288",
        "place(np.broadcast_to(1, (2**30, 2, 2)))": "67,108,864",
        "place(previous=np.broadcast_to(1, (2**20, 2**20)))": "524,288",
        "place('wide.csv')": "at most 128 rows",
        "place('wider.csv')": "at most 4,096",
        "place('long.csv')": "524,288",
        "place('far.csv')": "524,288",
        "place('a.npz')": "more than 256 MiB",
        "lm.rebalance_experts(np.broadcast_to(1, (2**20, 2**20)), 2, 1, 1, 1)": "524,288",
        "lm.context_groups([1] * 65_537, 2, 10)": "65,536",
        "lm.context_groups(np.broadcast_to(1, 2**30), 2, 10)": "65,536",
        "lm.context_groups([1], 2**16 + 2, 10)": "at most 65,536",
        "lm.context_groups([2**16] * 17, 2**16, 1)": "1,048,576",
    }
    assert_refused(cases, setup=BALANCING)
