"""A second evaluator and a brute force. They read the resolved form as plain values, and share no code with ours."""

import itertools
import math
import random
from collections import Counter
from fractions import Fraction

import pytest

import loadmaster as lm

METRICS = ("time_s", "first_chunk_s", "ttff_s", "tbf_s", "energy_j", "cost", "cost_gpus", "cost_per_hour", "gpus")


class Model:
    """A workflow under a set of rules. An allocation is a list of (stage, gpu, devices, replicas)."""

    def __init__(self, values, rules="deployable"):
        self.workflow, self.rules = lm.Workflow.load(values), rules
        self.values = self.workflow.to_dict()
        self.gpus = self.values["gpus"]
        self.stages = [stage for stage in self.values["stages"] if "configs" in stage]
        self.fixed = [stage for stage in self.values["stages"] if "configs" not in stage]

    @classmethod
    def random(cls, seed, rules, *, awkward=False, stages=3, units=9):
        """Times are in eighths of a second, so that ties are many and exact."""
        draw = random.Random(seed)

        def eighths(most):
            return draw.randint(1, 8 * most) / 8

        def config(gpu, devices, parts):
            return {
                "gpu": gpu,
                "devices": devices,
                "unit_s": [eighths(1 + 12 // devices) for _ in range(parts)],
                "setup_s": draw.choice([0, 0, eighths(6)]),
                "power_w": devices * draw.randint(20, 400),
                **draw.choice([{}, {"first_s": eighths(10)}]),
                **draw.choice([{}, {"weight_s": eighths(10)}]),
                **draw.choice([{}, {}, {"first_power_w": devices * draw.randint(20, 400)}]),
            }

        def stage(name):
            first = draw.randint(1, units)
            counts = [first, *draw.choice([[], [], [first * draw.randint(1, 3)]])]
            widths = [1, 2, 3, 5] if awkward else [1, 2, 4]
            rows = draw.sample(list(itertools.product("ab", widths)), 3)
            return {
                "name": name,
                "units": counts,
                "split": draw.random() < 0.75,
                "idle_counts": draw.random() < 0.8,
                "power_per_group": draw.random() < 0.2,
                "configs": [config(gpu, devices, len(counts)) for gpu, devices in rows],
            }

        chain = [stage(f"s{index}") for index in range(draw.randint(1, stages))]
        if draw.random() < 0.4:
            chain.insert(
                draw.randint(0, len(chain)), {"name": "api", "time_s": 1 + eighths(20), "first_s": 1, "price": 0.02}
            )
        sizes = [4, 6, 8] if awkward else [1, 2, 4, 8]
        gpus = {
            gpu: {"price_per_hour": eighths(5), "server_size": draw.choice(sizes), "idle_w": draw.randint(0, 60)}
            for gpu in "ab"
        }
        playback = draw.choice([{}, {"playback_s": eighths(30)}, {"playback_s": eighths(150)}])
        return cls({"stages": chain, "gpus": gpus, "frames": 100, "overlap": draw.random() < 0.3, **playback}, rules)

    def allowed(self, stage):
        """The configs that lie within a server or take whole ones."""

        def fits(config):
            size = self.gpus[config["gpu"]]["server_size"]
            return self.rules == "streamwise" or config["devices"] <= size or config["devices"] % size == 0

        return list(filter(fits, stage["configs"]))

    def any_allocation(self, draw, most=6):
        """None if a stage can run nowhere."""
        allocation = []
        for stage in self.stages:
            if not (configs := self.allowed(stage)):
                return None
            for config in draw.sample(configs, draw.randint(1, min(len(configs), 4)) if stage["split"] else 1):
                replicas = draw.randint(1, most) if stage["split"] else 1
                allocation.append((stage["name"], config["gpu"], config["devices"], replicas))
        return allocation

    def every_plan(self, fleet, at_most=math.inf):
        """The metrics of every allocation that the fleet holds, from the public evaluator. None if too many."""

        def options(stage):
            configs = self.allowed(stage)
            most = stage["max_replicas"] if stage["split"] else 1
            ranges = [range(min(most, fleet.get(one["gpu"], 0) // one["devices"]) + 1) for one in configs]
            for counts in itertools.product(*ranges):
                if sum(counts) == 1 or (sum(counts) and stage["split"]):
                    pairs = zip(configs, counts, strict=True)
                    yield [(stage["name"], one["gpu"], one["devices"], count) for one, count in pairs if count]

        allocations = [[]]
        for stage in self.stages:
            longer = [before + groups for groups in options(stage) for before in allocations]
            allocations = [one for one in longer if all(count <= fleet[gpu] for gpu, count in used(one).items())]
            if len(allocations) > at_most:
                return None
        evaluated = [lm.evaluate_serving(self.workflow, one, rules=self.rules) for one in allocations]
        return [metrics for metrics in evaluated if self.rules == "streamwise" or fits(metrics, fleet)]

    def evaluate(self, allocation, servers):
        """Each metric, given the servers of each type that the allocation takes."""
        run = whole_units if self.rules == "deployable" else shares
        spans, work = [(stage["time_s"], stage["first_s"]) for stage in self.fixed], []
        playback_s = self.values["playback_s"] or 0
        lags, first_units = [max(first, time - playback_s) for time, first in spans], []
        for stage in self.stages:
            counts = {(gpu, devices): count for name, gpu, devices, count in allocation if name == stage["name"]}
            groups = [(one, counts[key]) for one in stage["configs"] if (key := (one["gpu"], one["devices"])) in counts]
            loads = run(stage, groups)
            spans.append((max(load[1] for load in loads), min(load[0]["first_s"] for load in loads if load[1])))
            work += loads
            if self.rules == "deployable" and playback_s:
                made = [end for _, end in dealt(stage, groups)]
                lags.append(earliest_start_s(made, spans[-1][1], playback_s))
                first_units.append(made[0])
        first_s = sum(first for _, first in spans)
        if self.values["overlap"]:
            time_s = first_s + max(0, *(time - first for time, first in spans))
        else:
            time_s = sum(time for time, _ in spans)
        start_s = first_s
        if first_units:
            waits = [lag - first for lag, (_, first) in zip(lags, spans, strict=True)]
            start_s = max(first_s + (max if self.values["overlap"] else sum)(waits), *first_units)
        price = {name: gpu["price_per_hour"] for name, gpu in self.gpus.items()}
        per_hour = sum(count * self.gpus[gpu]["server_size"] * price[gpu] for gpu, count in servers.items())
        return {
            "time_s": time_s,
            "first_chunk_s": first_s,
            "ttff_s": max(start_s, time_s - playback_s),
            "tbf_s": max(0, time_s - first_s) / (self.values["frames"] - self.values["first_chunk_frames"]),
            "energy_j": sum(
                busy_j + idle * self.gpus[config["gpu"]]["idle_w"] * config["devices"] * (time_s - busy_s)
                for config, busy_s, busy_j, idle in work
            ),
            "cost": time_s / 3600 * per_hour + sum(stage["price"] for stage in self.fixed),
            "cost_gpus": time_s / 3600 * sum(count * price[gpu] for gpu, count in used(allocation).items()),
            "cost_per_hour": per_hour,
            "gpus": sum(used(allocation).values()),
        }

    def check(self, metrics, fleet=None):
        """Asserts that an allocation is legal, and that its figures and its layout are right."""
        allocation = [(group.stage, group.gpu, group.devices, group.replicas) for group in metrics.groups]
        assert len({group[:3] for group in allocation}) == len(allocation)
        for stage in self.stages:
            own = [group for group in allocation if group[0] == stage["name"]]
            assert own
            assert stage["split"] or [group[3] for group in own] == [1]
            assert {group[1:3] for group in own} <= {(one["gpu"], one["devices"]) for one in self.allowed(stage)}
        if self.rules == "deployable":
            servers = self.check_layout(metrics.servers, allocation)
            assert fleet is None or fits(metrics, fleet)
        else:
            servers = {gpu: -(-count // self.gpus[gpu]["server_size"]) for gpu, count in used(allocation).items()}
            assert metrics.servers == ()
        assert fleet is None or all(count <= fleet[gpu] for gpu, count in used(allocation).items())
        assert {held.gpu: held.used for held in metrics.usage if held.used} == used(allocation)
        assert metrics.rented == {gpu: count * self.gpus[gpu]["server_size"] for gpu, count in servers.items()}
        found = {name: getattr(metrics, name) for name in METRICS}
        assert found == pytest.approx(self.evaluate(allocation, servers), rel=1e-9, abs=1e-12)

    def check_layout(self, runs, allocation):
        """Walks the servers one by one, and returns how many each type has."""
        servers, placed = Counter(), Counter()
        for run in runs:
            size = self.gpus[run.gpu]["server_size"]
            assert run.first == servers[run.gpu]
            assert run.holds
            for _ in range(run.count):
                servers[run.gpu] += 1
                taken = [tenant.replicas * min(tenant.devices, size) for tenant in run.holds]
                assert 0 < min(taken) <= sum(taken) <= size
                for tenant, gpus in zip(run.holds, taken, strict=True):
                    placed[tenant.stage, run.gpu, tenant.devices] += gpus
            assert all(run.count * size % tenant.devices == 0 for tenant in run.holds if tenant.devices > size)
        assert placed == {(stage, gpu, devices): devices * count for stage, gpu, devices, count in allocation}
        return servers


def used(allocation):
    counts = Counter()
    for _, gpu, devices, replicas in allocation:
        counts[gpu] += devices * replicas
    return counts


def fits(metrics, fleet):
    """Whether each server's replicas fit the GPUs that the fleet has there. Its last server may be partial."""
    sizes = {held.gpu: held.server_size for held in metrics.usage}
    return all(
        min(sum(tenant.devices * tenant.replicas for tenant in run.holds), sizes[run.gpu])
        <= fleet[run.gpu] - (run.first + run.count - 1) * sizes[run.gpu]
        for run in metrics.servers
    )


def busy_j(config, first_s, time_s):
    if config["first_power_w"] is None:
        return config["power_w"] * time_s
    return config["first_power_w"] * first_s + config["power_w"] * max(0, time_s - first_s)


def earliest_start_s(made, first_s, playback_s):
    """Plays a stage's units one by one from its first output, and starts later by however long it has to wait."""
    play_s = playback_s / len(made)
    start_s = max(first_s, made[0] - play_s)  # The first unit streams, and must be whole once it has played.
    for played, end_s in enumerate(made[1:], start=1):
        start_s += max(0, end_s - (start_s + played * play_s))
    return start_s


def dealt(stage, groups):
    """The replica that makes each unit in turn, and when it ends."""
    units = stage["units"]
    replicas = [config for config, count in groups for _ in range(count)]
    steps = [
        float(sum(count * Fraction(seconds) for count, seconds in zip(units, config["unit_s"], strict=True)) / units[0])
        for config in replicas
    ]
    taken, made = [0] * len(replicas), []
    for _ in range(units[0]):
        ends = [one["setup_s"] + (count + 1) * step for one, count, step in zip(replicas, taken, steps, strict=True)]
        made.append((ends.index(min(ends)), min(ends)))
        taken[made[-1][0]] += 1
    return made


def whole_units(stage, groups):
    """The (config, busy time, busy energy, 1) of each replica, dealing one unit at a time."""
    replicas, ends = [config for config, count in groups for _ in range(count)], dict(dealt(stage, groups))
    times = [ends.get(index, 0) for index in range(len(replicas))]
    return [
        (one, time, busy_j(one, min(one["first_s"], time), time), 1) for one, time in zip(replicas, times, strict=True)
    ]


def shares(stage, groups):
    """The (config, busy time, busy energy, replicas that draw idle power) of each group, as StreamWise has them."""
    total, loads = sum(count / config["weight_s"] for config, count in groups), []
    for config, count in groups:
        time_s = 0
        for part, (units, unit_s) in enumerate(zip(stage["units"], config["unit_s"], strict=True)):
            taken = max(1, math.ceil(count / config["weight_s"] / total * units - 1e-9))
            time_s += max(taken / count, 1) * (unit_s + (0 if part else config["setup_s"] / taken))
        energy_j = busy_j(config, config["first_s"], time_s) * (1 if stage["power_per_group"] else count)
        loads.append((config, time_s, energy_j, count if stage["idle_counts"] else 0))
    return loads


@pytest.fixture(scope="session")
def model():
    return Model


@pytest.fixture(params=["deployable", "streamwise"])
def rules(request):
    return request.param


@pytest.fixture
def film():
    """A workflow as a user writes one, which a test may change."""
    rows = [
        ("script", "A100", 1, 6, 300),
        ("script", "H100", 1, 2.5, 500),
        ("video", "A100", 1, 40, 350),
        ("video", "A100", 4, 13, 1300),
        ("video", "H100", 1, 18, 600),
        ("video", "H100", 4, 6.25, 2200),
        ("upscale", "A100", 1, 0.25, 250),
        ("upscale", "H100", 1, 0.125, 400),
    ]
    return {
        "name": "film",
        "playback_s": 60,
        "frames": 240,
        "profiles": [dict(zip(("stage", "gpu", "devices", "latency_s", "power_w"), row, strict=True)) for row in rows],
        "gpus": {
            "A100": {"price_per_hour": {"spot": 1.5, "reserved": 3}, "idle_w": 50},
            "H100": {"price_per_hour": {"spot": 3, "reserved": 6}, "idle_w": 70},
        },
        "stages": [
            {"name": "script"},
            {"name": "speech", "time_s": 2, "first_s": 0.5, "price": 0.01},
            {"name": "video", "units": 12},
            {"name": "upscale", "units": 240},
        ],
        "variants": {
            "upscaler": {
                "searchable": True,
                "choices": {"on": {}, "off": {"drop": ["upscale"], "multiply": {"video": 4}}},
            },
            "quality": {"choices": {"full": {}, "draft": {"multiply": {"video": 0.25}}}},
        },
    }
