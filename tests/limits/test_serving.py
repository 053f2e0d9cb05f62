"""Past each limit of a workflow or of the serving planner, the refusal names it, under a cap on memory."""

from processes import assert_refused, linux_only

pytestmark = linux_only

SETUP = """
import itertools

def rows(stages=1, gpus=1, widths=1):
    places = itertools.product(range(stages), range(gpus), range(1, widths + 1))
    return [dict(stage=f"s{s}", gpu=f"g{g}", devices=width, latency_s=1) for s, g, width in places]

def flow(stages=1, gpus=1, widths=1, stage={}, **keys):
    steps = [{"name": f"s{s}", **stage} for s in range(stages)]
    return lm.Workflow.from_dict({"stages": steps, "profiles": rows(stages, gpus, widths), **keys})

def names(count, value=1):
    return {f"n{number}": value for number in range(count)}

def resolved(stages):
    configs = [dict(gpu="g", devices=width, unit_s=[1]) for width in range(1, 1025)]
    return lm.Workflow.from_dict({"stages": [dict(name=name, units=[1], configs=configs) for name in names(stages)]})

two_ways = {"searchable": True, "choices": {"a": {}, "b": {"multiply": {"s0": 2}}}}
group = ("s0", "g0", 1)
"""
CASES = {
    "flow(stages=65)": "from 1 to 64 items",
    "flow(gpus=33)": "at most 32 types of GPU",
    "flow(gpus=2, widths=513)": "from 1 to 1,024 items",
    "flow(profiles=rows() * 10**7)": "to 4,096 items",
    "flow(profiles='many.csv')": "at most 4,096 rows",
    "flow(stages=4, widths=1024, base='podcast')": "at most 4,096 rows",
    "resolved(64)": "at most 4,096 configs",
    "flow(profiles='sparse.csv')": "larger than 64 MiB",
    "lm.Workflow.load('sparse.yaml')": "larger than",
    "lm.Workflow.load('circle.yaml')": "more than 8 deep",
    "flow(profiles=[rows()[0] | {'devices': 1025}])": "at most 1,024",
    "flow(gpus=1, stage={'units': 2**31})": "to 2,147,483,647",
    "flow(frames=2**31)": "to 2,147,483,647",
    "flow(playback_s=1e10)": "at most 1e+09",
    "flow(parameters=names(10**5))": "at most 256 entries",
    "flow(variants=names(33, two_ways))": "at most 32 entries",
    "flow(variants={'v': {'choices': names(65, None)}})": "at most 64 entries",
    "flow(name='n' * 10**7)": "1 to 100 characters",
    "flow(frames='1+' * 10**6 + '1')": "longer than 200 characters",
    "flow(stages=9, variants={'v': {'choices': {'a': {'fuse': {f's{s}': 's0' for s in range(1, 9)}}}}})": "to 8 items",
    "lm.plan_serving(flow(), {'g0': 10**6 + 1})": "at most 1,000,000",
    "lm.plan_serving(flow(variants=names(9, two_ways)), '1xg0', search_variants=True)": "at most 256",
    "lm.plan_serving(flow(), '1xg0', search_variants=itertools.repeat('v'))": "at most 32 items",
    "lm.serving_frontier(flow(), points=1001)": "at most 1,000",
    "lm.evaluate_serving(flow(), itertools.repeat((*group, 0)))": "at most 4,096 items",
    "lm.evaluate_serving(flow(), [(*group, 10**6 + 1)])": "at most 1,000,000",
    "lm.evaluate_serving(flow(), [(*group, 1)], stages=itertools.repeat('s0'))": "at most 64 items",
    "lm.evaluate_serving_many(flow(), [group], np.broadcast_to(1, (2**40, 1)))": "at most 10,000,000 rows",
    "lm.evaluate_serving_many(flow(), [group], [[1]] * (10**7 + 1))": "at most 10,000,000 rows",
    "lm.scale_serving(flow(), [(*group, 1)], 2e9)": "at most 1e+09",
    "lm.scale_serving(flow(), [(*group, 1)], 1, mix={'v': names(10**5)})": "at most 64 entries",
}


def test_each_refusal_names_its_limit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "many.csv").write_text("stage,gpu,devices,latency_s\n" + "s0,g0,1,1\n" * 10**6)
    (tmp_path / "circle.yaml").write_text("base: circle.yaml")
    for name in ("sparse.csv", "sparse.yaml"):
        with (tmp_path / name).open("wb") as file:
            file.truncate(2**34)
    assert_refused(CASES, setup=SETUP)
