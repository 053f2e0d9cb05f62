"""What the plans are held against: a validator, textbook methods and brute force. None of it uses loadmaster."""

import math
import random
from collections import Counter

import pytest


class Check:
    """Reads a plan as a user would, and works every figure out again."""

    @staticmethod
    def pieces(lengths, capacity, multiple=1, oversize="error"):
        """The sample and the tokens that each index of a packing stands for. A dropped sample has none."""
        longest = capacity // multiple * multiple
        kept = {"alone": lambda n: n, "drop": lambda n: n * (n <= longest)}.get(oversize, lambda n: min(n, longest))
        pieces = [(sample, kept(n)) for sample, n in enumerate(lengths)]
        if oversize == "split":
            for sample, n in enumerate(lengths):
                pieces += [(sample, min(n - start, longest)) for start in range(longest, n, longest)]
        return pieces

    @staticmethod
    def fits(lengths, capacity, *, multiple=1, max_samples=None, oversize="error", budgets=None, footprints=None):
        """A function that says whether some indices may share a row."""
        pieces = Check.pieces(lengths, capacity, multiple, oversize)

        def fits(row):
            room = sum(math.ceil(pieces[index][1] / multiple) * multiple for index in row)
            return (
                (room <= capacity or (oversize == "alone" and len(row) == 1))
                and len(row) <= (max_samples or math.inf)
                and all(
                    sum(footprints[name][pieces[i][0]] for i in row) <= cap for name, cap in (budgets or {}).items()
                )
            )

        return fits

    @staticmethod
    def kept(lengths, capacity, multiple=1, oversize="error", **_):
        """The tokens of each index that must be in a row."""
        return {index: n for index, (_, n) in enumerate(Check.pieces(lengths, capacity, multiple, oversize)) if n}

    @staticmethod
    def rows(rows, lengths, capacity, **rules):
        assert sorted(index for row in rows for index in row) == list(Check.kept(lengths, capacity, **rules))
        fits = Check.fits(lengths, capacity, **rules)
        assert [row for row in rows if not row or not fits(row)] == []

    @staticmethod
    def packing(packing, lengths, capacity, **rules):
        rows, kept = list(packing.bins), Check.kept(lengths, capacity, **rules)
        Check.rows(rows, lengths, capacity, **rules)
        assert all(packing.bin_of[index] == at for at, row in enumerate(rows) for index in row)
        assert packing.lower_bound <= packing.num_bins == len(rows)
        assert (packing.tokens, packing.tokens_lost) == (sum(kept.values()), sum(lengths) - sum(kept.values()))
        room = sum(max(capacity, *(kept[index] for index in row)) for row in rows)
        assert packing.efficiency == pytest.approx(packing.tokens / room if rows else 1)
        multiple = rules.get("multiple", 1)
        taken = [sum(math.ceil(kept[index] / multiple) * multiple for index in row) for row in rows]
        assert packing.bin_tokens.tolist() == taken
        assert packing.is_oversized.tolist() == [tokens > capacity for tokens in taken]

    @staticmethod
    def regrouping(plan, costs):
        """What `balance` and `micro_batches` share."""
        order = [index for group in plan.indices for index in group]
        assert order == plan.order.tolist()
        assert [order[at] for at in plan.inverse] == list(range(len(order))) == list(range(len(costs)))
        assert plan.loads.tolist() == pytest.approx([sum(costs[index] for index in group) for group in plan.indices])
        assert plan.lower_bound <= plan.makespan * (1 + 1e-12)

    @staticmethod
    def loads(bins, lengths, costs, seq_len, bins_per_rank=1, padding=lambda _: 0):
        each = [sum(costs[i] for i in row) + padding(max(seq_len - sum(lengths[i] for i in row), 0)) for row in bins]
        return [sum(each[at : at + bins_per_rank]) for at in range(0, len(each), bins_per_rank)]

    @staticmethod
    def score(loads, ranks, objective="makespan"):
        rounds = [loads[at : at + ranks] for at in range(0, len(loads), ranks)]
        if objective == "makespan":
            return sum(map(max, rounds))
        return sum((load * ranks / sum(one) - 1) ** 2 / ranks for one in rounds if any(one) for load in one)

    @staticmethod
    def epoch(by_rank, lengths, seq_len, rows_per_batch=1, **rules):
        """Checks every rank's batches, and returns how often each index came."""
        assert len({len(batches) for batches in by_rank}) == 1
        fits = Check.fits(lengths, seq_len, **rules)
        for batch in (batch for batches in by_rank for batch in batches):
            assert {type(index) for index in batch} == {int}
            rows = [[]]
            for index in batch:  # No other cut of the same order takes fewer rows.
                if not fits([*rows[-1], index]):
                    rows.append([])
                rows[-1].append(index)
            assert len(rows) <= rows_per_batch
        return Counter(index for batches in by_rank for batch in batches for index in batch)


class Textbook:
    @staticmethod
    def best_fit_decreasing(sizes, fits):
        """The number of rows. `sizes` maps each index to the room that it takes."""
        rows = []
        for index in sorted(sizes, key=lambda index: -sizes[index]):
            if open_rows := [row for row in rows if fits([*row, index])]:
                max(open_rows, key=lambda row: sum(sizes[other] for other in row)).append(index)
            else:
                rows.append([index])
        return len(rows)

    @staticmethod
    def lpt(costs, speeds):
        """The makespan when each sample, from the costliest down, goes where it would finish first."""
        loads = [0] * len(speeds)
        for cost in sorted(costs, reverse=True):
            loads[min(range(len(speeds)), key=lambda rank: (loads[rank] + cost) / speeds[rank])] += cost
        return max(load / speed for load, speed in zip(loads, speeds, strict=True))

    @staticmethod
    def partitions(indices, fits=lambda _: True):
        """Every way to put the indices into rows that fit."""
        found = [[]]
        for index in indices:
            found = [
                [*rows[:at], [*row, index], *rows[at + 1 :]]
                for rows in found
                for at, row in enumerate([*rows, []])
                if fits([*row, index])
            ]
        return found


class Draw(random.Random):
    def lengths(self, count, longest):
        """Of a shape that is drawn too: flat, long-tailed, few values, or near a third of the row."""
        few = [self.randint(1, longest) for _ in range(3)]
        one = self.choice(
            [
                lambda: self.randint(1, longest),
                lambda: math.ceil(longest * self.uniform(0.01, 1) ** 3),
                lambda: self.choice(few),
                lambda: math.ceil(longest * self.uniform(0.2, 0.5)),
            ]
        )
        return [one() for _ in range(count)]

    def costs(self, count):
        """Whole, fractional, as large as FLOPs, or with many zeros."""
        one = self.choice([lambda n: n, math.sqrt, lambda n: 1e15 * n * n + 0.3e19 * n, lambda n: n % 3])
        return [one(n) for n in self.lengths(count, 100)]

    def budgets(self, count):
        """None, one or two, as keyword arguments."""
        caps = {name: self.randint(0, 12) for name in ["patches", "frames"][: self.choice([0, 0, 1, 2])]}
        used = {name: [self.randint(0, cap) * self.randint(0, 1) for _ in range(count)] for name, cap in caps.items()}
        return {"budgets": caps, "footprints": used}

    def packing(self, count):
        """Lengths, a capacity, and any mixture of the other rules."""
        capacity = self.choice([8, 9, 17, 33, 100, 4097])
        multiple = self.choice([1, 1, 2, 3, 8])
        oversize = self.choice(["error", "error", "alone", "drop", "truncate", "split"])
        lengths = self.lengths(count, capacity // multiple * multiple)
        if oversize != "error" and count:
            for index in self.choices(range(count), k=1 + count // 10):
                lengths[index] = self.choice([capacity, capacity + 1, 2 * capacity, 2 * capacity + 3])
        rules = {"multiple": multiple, "oversize": oversize, "max_samples": self.choice([None, None, 1, 2, 3, 5])}
        return lengths, capacity, rules | self.budgets(count)


@pytest.fixture
def check():
    return Check


@pytest.fixture
def textbook():
    return Textbook


@pytest.fixture
def draw():
    return Draw(0)
