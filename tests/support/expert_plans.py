"""Loads of experts, and the figures of a placement, worked out with no code of the planner's."""

import numpy as np


def skewed_loads(layers, experts, seed=0, spread=1.0):
    return np.random.default_rng(seed).lognormal(8, spread, (layers, experts)).round()


def drifted(loads, seed=1):
    return (loads * np.random.default_rng(seed).lognormal(0, 0.15, loads.shape)).round()


def shares(loads, row):
    assert sorted(set(row)) == list(range(len(loads)))
    return loads[row] / np.bincount(row)[row] / (loads.sum() or 1)


def imbalance(loads, row, gpus):
    return max(shares(loads, row).reshape(gpus, -1).sum(1).max() * gpus - 1, 0)


def imbalances(loads, expert_of, gpus):
    return np.array([imbalance(*layer, gpus) for layer in zip(loads, np.asarray(expert_of), strict=True)])


def served(loads, row, nodes, groups):
    """The share of the load of each group on each node."""
    table = np.zeros((groups, nodes))
    np.add.at(table, (row // (len(loads) // groups), np.arange(len(row)) // (len(row) // nodes)), shares(loads, row))
    return table


def away(loads, row, nodes, groups):
    table = served(loads, row, nodes, groups)
    return table.sum() - table.max(1).sum()


def most_alike(row, gpus):
    return max(np.bincount(gpu).max() for gpu in np.reshape(row, (gpus, -1)))


def eplb_plan(loads, gpus, slots, nodes=1, groups=1):
    """By EPLB's published method."""

    def deal(weights, bins):
        held = [[] for _ in range(bins)]
        for item in np.argsort(-weights, kind="stable"):
            has_room = (items for items in held if len(items) < len(weights) // bins)
            min(has_room, key=lambda items: weights[items].sum()).append(item)
        return held

    def layer_plan(layer):
        for node in deal(layer.reshape(groups, -1).sum(1), nodes):
            experts = np.arange(len(layer)).reshape(groups, -1)[sorted(node)].ravel()
            copies = np.ones(len(experts), int)
            for _ in range(slots // nodes - len(experts)):
                copies[(layer[experts] / copies).argmax()] += 1
            yield experts.repeat(copies)[np.ravel(deal((layer[experts] / copies).repeat(copies), gpus // nodes))]

    return np.array([np.concatenate(list(layer_plan(layer))) for layer in loads])
