"""A workflow as its author describes it, with formulas and variants. Each field is a key of the file."""
# ruff: noqa: RUF012 (msgspec copies an empty default)

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any

from msgspec.structs import asdict, force_setattr, replace

from loadmaster.errors import InputError, naming
from loadmaster.files.records import known_fields, read_fields
from loadmaster.hardware.cluster import parse_price
from loadmaster.models import Model
from loadmaster.options import Option, switch
from loadmaster.record import Record
from loadmaster.serving.workflow import llm, stages
from loadmaster.serving.workflow.formulas import Formula, check_names, evaluate, is_name, names_in, parse_formula
from loadmaster.serving.workflow.stages import DERIVED, MAX_STAGES, amount, list_of, mapping_of, parse_name, record_of
from loadmaster.units import shown
from loadmaster.words import fold, nearest, parse_flag

PRICING = "pricing"
MAX_NAMES, MAX_VARIANTS, MAX_CHOICES = 256, 32, 64
ROW_NAMES = {
    "unit_s": ("latency_s", "devices"),
    "first_s": ("latency_s", "devices", "unit_s", "setup_s"),
    "weight_s": ("latency_s", "devices", "unit_s", "setup_s", "first_s", "fused_latency_s"),
}
"""The keys of a stage that are worked out for each row of its profile, and what each may use besides parameters."""


def spelling(name: str, known: Iterable[str]) -> str | None:
    """The one of `known` that `name` means."""
    folded = fold(name)
    return next((other for other in known if fold(other) == folded), None)


def hint(name: str, known: Collection[str]) -> str:
    """The end of a message about `name` if it looks like a slip for one of `known`, and otherwise nothing."""
    return f": {nearest(name, known)}" if get_close_matches(name.casefold(), [*map(str.casefold, known)]) else ""


def pick(value: object, what: str, choices: Collection[str]) -> str:
    """One of `choices`, where true, yes and on are all one."""
    text = shown(value) if type(value) is int else value
    if isinstance(text, str) and (choice := spelling(text, choices)):
        return choice
    if (flag := _as_flag(value)) is not None and (same := [one for one in choices if _as_flag(one) is flag]):
        return same[0]
    advice = nearest(value, choices) if choices else "the workflow has none to choose from"
    raise InputError(f"{what} cannot be {shown(value)}: {advice}")


def _as_flag(value: object) -> bool | None:
    with contextlib.suppress(InputError):
        return parse_flag(value, "it")
    return None


def parse_names(value: object, what: str) -> tuple[str, ...]:
    """A list of names, or one alone."""
    read = list_of(parse_name, f"{what}, item", least=0, most=MAX_NAMES)
    return tuple(read([value] if isinstance(value, str) else value, what))


def parse_parameters(value: object, what: str) -> dict[str, Formula]:
    """Under the names by which formulas know them."""
    parameters = mapping_of(parse_formula, "parameter", most=MAX_NAMES)(value, what)
    for name in parameters:
        if not is_name(fold(name)) or fold(name) in (PRICING, *ROW_NAMES["weight_s"]):
            raise InputError(
                f"a parameter cannot be named {name!r}: use letters, digits and _, and no word that formulas use"
            )
    return {fold(name): formula for name, formula in parameters.items()}


def _parse_naive(value: object, what: str) -> dict[str, Any]:
    """The keys of a `NaiveShare`, whose counts may be formulas. A `replica_cap` of None means no cap."""
    given = known_fields(value, stages.NaiveShare.__struct_fields__, what)
    counts = {key: one for key, one in given.items() if key != "grow" and one is not None}
    with naming(what):
        others = read_fields({key: given[key] for key in given if key not in counts}, stages.NaiveShare, what)
        return others | {key: parse_formula(one, key) for key, one in counts.items()}


def parse_gpus(value: object, what: str) -> dict[str, dict[str, Any]]:
    """Every figure filled in, so that a saved workflow means the same whatever becomes of the catalogue."""
    gpus: dict[str, dict[str, Any]] = {}
    for name, terms in mapping_of(stages.gpu_terms, "GPU", most=stages.MAX_GPU_TYPES)(value, what).items():
        lists, expected = {}, _price_lists(gpus)
        if isinstance(terms.get("price_per_hour"), Mapping):
            read = mapping_of(parse_price, f"GPU {name!r}: price_per_hour", most=MAX_NAMES)
            prices = read(terms.pop("price_per_hour"), f"the price_per_hour of {name!r}")
            lists["price_per_hour"] = {spelling(label, expected) or label: price for label, price in prices.items()}
            if not prices or (expected and lists["price_per_hour"].keys() != set(expected)):
                raise InputError(
                    f"GPU {name!r} has the price lists {list(prices)}: give each GPU the same lists, "
                    f"such as {' and '.join(expected or ('spot', 'reserved'))}, or one price for all of them"
                )
        offer = stages.gpu_offer(name, terms)
        gpus[name] = {key: getattr(offer, key) for key in stages.GPU_KEYS} | lists
    return gpus


def _price_lists(gpus: Mapping[str, Mapping[str, Any]]) -> tuple[str, ...]:
    prices = (terms["price_per_hour"] for terms in gpus.values())
    return next((tuple(price) for price in prices if isinstance(price, dict)), ())


def _parse_price(value: object, what: str) -> Formula:
    return parse_formula(value.strip().strip("$") if isinstance(value, str) else value, what)


def _formula(help: str) -> Option:
    return Option(help, "FORMULA", parse_formula)


class Measurement(Record, frozen=True, kw_only=True, omit_defaults=True):
    """A row of the profiles: one replica of a stage, on so many GPUs of one type."""

    stage: stages.StageName
    gpu: stages.GpuName
    devices: stages.Devices
    latency_s: Annotated[float, amount("seconds for a unit, or for what unit_s scales to one", stages.parse_time)]
    first_latency_s: Annotated[float | None, amount("the same to the first output", stages.parse_time)] = None
    power_w: stages.Power = None
    first_power_w: stages.FirstPower = None
    note: stages.Note = None

    def __post_init__(self) -> None:
        stages.check_power(self.power_w, self.first_power_w)


class Step(Record, frozen=True, kw_only=True, omit_defaults=True):
    """A stage. One with a `time_s` uses no GPU, and has no other keys than `about`, `first_s` and `price`."""

    name: stages.StageName
    about: Annotated[
        str | None, Option("what it does, in a few words that plans repeat", "TEXT", stages.parse_note)
    ] = None
    units: Annotated[Formula | None, _formula("pieces of work in a request, which replicas share; by default 1")] = None
    split: Annotated[bool | None, stages.SPLIT] = None
    max_replicas: Annotated[Formula | None, _formula("the most on any one row; by default, units")] = None
    unit_s: Annotated[Formula | None, _formula("seconds for a unit, from a row's devices and latency_s")] = None
    first_s: Annotated[Formula | None, _formula("seconds to its first output; by default, to its first unit")] = None
    weight_s: Annotated[Formula | None, _formula("the inverse of a replica's share; by default, its time")] = None
    naive: Annotated[dict[str, Any], Option("its share in the baseline: see NaiveShare", "MAPPING", _parse_naive)] = {}
    time_s: Annotated[Formula | None, _formula("seconds for a request, if it uses no GPU")] = None
    price: Annotated[Formula | None, Option("for a request, if it uses no GPU", "FORMULA", _parse_price)] = None
    model: Annotated[Model | None, llm.MODEL] = None
    input_tokens: Annotated[Formula | None, _formula("in a prompt to that model; a unit is one request")] = None
    output_tokens: Annotated[Formula | None, _formula("in its answer")] = None
    weights: llm.Weights = None
    kv_dtype: llm.KvDtype = None
    engine: llm.EngineName = None
    limits: llm.Limits = None

    def __post_init__(self) -> None:
        stated = [key for key in llm.Llm.__struct_fields__ if getattr(self, key) is not None]
        if stated and (missing := [key for key in ("model", "input_tokens", "output_tokens") if key not in stated]):
            raise InputError(f"it has {stated[0]}, so it also needs {' and '.join(missing)}")
        if self.model and self.unit_s is not None:
            raise InputError("unit_s would not reach the estimates of its model: change its tokens or units instead")
        if self.uses_gpus and self.price is not None:
            raise InputError("price is for a stage that uses no GPU: give it a time_s, or price its GPUs under gpus")
        given = (key for key, value in asdict(self).items() if value not in (None, {}) and key != "about")
        if not self.uses_gpus and (others := [key for key in given if key not in stages.FixedStage.__struct_fields__]):
            raise InputError(f"with a time_s it uses no GPU, so it cannot have {' or '.join(others)}")

    @property
    def uses_gpus(self) -> bool:
        return self.time_s is None


_SET = Option("parameters' values, unless you set them", read=mapping_of(parse_formula, "set", most=MAX_NAMES))
_MULTIPLY = Option("a factor for each stage's latencies", read=mapping_of(parse_formula, "multiply", most=MAX_NAMES))
_FUSE = Option("for each stage, the one whose replicas run it", read=mapping_of(parse_name, "fuse", most=MAX_NAMES))


class Choice(Record, frozen=True, kw_only=True, omit_defaults=True):
    """What one choice of a variant changes."""

    set: Annotated[dict[str, Formula], _SET] = {}
    drop: Annotated[tuple[str, ...], Option("stages to leave out", "LIST", parse_names)] = ()
    multiply: Annotated[dict[str, Formula], _MULTIPLY] = {}
    fuse: Annotated[dict[str, str], _FUSE] = {}


_CHOICES = Option("what each changes, by name", "MAPPING", mapping_of(record_of(Choice), "choice", most=MAX_CHOICES))


class Variant(Record, frozen=True, kw_only=True):
    """A named choice between ways to run a workflow."""

    choices: Annotated[dict[str, Choice], _CHOICES]
    default: Annotated[str, Option("the one that is taken; by default, the first", read=lambda one, _: one)] = DERIVED
    searchable: Annotated[bool, switch("whether all give the same output, so that the planner may pick one")] = False

    def __post_init__(self) -> None:
        if not self.choices:
            raise InputError("choices is empty: give at least one")
        stages.derive(self, default=next(iter(self.choices)))
        force_setattr(self, "default", pick(self.default, "default", self.choices))

    @property
    def changes_anything(self) -> bool:
        return any(choice != self.choices[self.default] for choice in self.choices.values())

    def without(self, parameters: Collection[str], dropped: Collection[str] = ()) -> "Variant":
        """Setting none of these parameters, since a value that the user gave comes first, and naming no such stage."""
        choices = {
            label: Choice(
                set={name: value for name, value in choice.set.items() if name not in parameters},
                drop=tuple(name for name in choice.drop if name not in dropped),
                multiply={name: factor for name, factor in choice.multiply.items() if name not in dropped},
                fuse={name: host for name, host in choice.fuse.items() if name not in dropped and host not in dropped},
            )
            for label, choice in self.choices.items()
        }
        return replace(self, choices=choices)


WorkflowName = Annotated[str, Option("what plans call it; by default, the file's name", read=parse_name)]
Overlap = Annotated[bool, switch("whether each stage starts on the first output of the one before")]
PROFILES = Option(
    "a CSV file, or its rows", "LIST", list_of(record_of(Measurement), "profiles, row", least=0, most=stages.MAX_ROWS)
)
_STAGES = Option("in order", "LIST", list_of(record_of(Step), "stage", most=MAX_STAGES))
_VARIANTS = Option("by name", "MAPPING", mapping_of(record_of(Variant), "variant", most=MAX_VARIANTS))
_GPUS = Option("the terms of each, whose price_per_hour may map price lists to prices", "MAPPING", parse_gpus)


class Description(Record, frozen=True, kw_only=True):
    """A workflow's file. A setting changes the parameter or the default that it names, so this is all its state."""

    name: WorkflowName = "workflow"
    parameters: Annotated[dict[str, Formula], Option("numbers or formulas, by name", "MAPPING", parse_parameters)] = {}
    playback_s: Annotated[Formula | None, _formula("how long the output plays for; none for a batch pipeline")] = None
    frames: Annotated[Formula | None, _formula("in the output")] = None
    first_chunk_frames: Annotated[Formula | None, _formula("in its first piece; by default 1")] = None
    overlap: Overlap = False
    pricing: Annotated[str | None, Option("the price list to use; by default, the first", read=parse_name)] = None
    gpus: Annotated[dict[str, dict[str, Any]], _GPUS] = {}
    stages: Annotated[tuple[Step, ...], _STAGES]
    variants: Annotated[dict[str, Variant], _VARIANTS] = {}
    profiles: Annotated[tuple[Measurement, ...], PROFILES] = ()

    @property
    def choices(self) -> dict[str, tuple[str, ...]]:
        """The choices of each variant, with the price lists as one more."""
        choices = {name: tuple(variant.choices) for name, variant in self.variants.items()}
        return choices | ({PRICING: lists} if (lists := _price_lists(self.gpus)) else {})

    @property
    def chosen(self) -> dict[str, str]:
        chosen = {name: variant.default for name, variant in self.variants.items()}
        return chosen | ({PRICING: self.pricing} if self.pricing else {})

    @property
    def listed_prices(self) -> dict[str, float]:
        """The price of each GPU in the chosen list. One with a single price is in no list."""
        prices = {name: terms["price_per_hour"] for name, terms in self.gpus.items()}
        return {name: price[self.pricing] for name, price in prices.items() if isinstance(price, dict)}

    def values(self) -> dict[str, float]:
        """Each parameter's value under the chosen variants, in the order of the file."""
        formulas = dict(self.parameters)
        for variant in self.variants.values():
            formulas |= variant.choices[variant.default].set
        try:
            order = [*TopologicalSorter({name: names_in(text) for name, text in formulas.items()}).static_order()]
        except CycleError as error:
            raise InputError(f"a parameter depends on itself: {' needs '.join(reversed(error.args[1]))}") from None
        values: dict[str, float] = {}
        for name in order:
            values[name] = evaluate(formulas[name], f"parameter {name}", values)
        return {name: values[name] for name in formulas}

    def changed(self, settings: Mapping[str, object]) -> "Description":
        """With these parameters' values and these variants' choices as its own."""
        parameters, choices, chosen = dict(self.parameters), self.choices, self.chosen
        known, given = [*parameters, *choices], set()
        for written, value in settings.items():
            if (name := spelling(written, known)) is None:
                advice = nearest(written, known) if known else "it has no parameters, variants or price lists"
                raise InputError(f"there is no setting {shown(written)}: {advice}")
            if name in given:
                raise InputError(f"{name} is set twice")
            given.add(name)
            if name in choices:
                chosen[name] = pick(value, name, choices[name])
            else:
                parameters[name] = parse_formula(value, name)
                check_names(parameters[name], name, parameters)
        variants = {name: replace(one.without(given), default=chosen[name]) for name, one in self.variants.items()}
        return replace(self, parameters=parameters, variants=variants, pricing=chosen.get(PRICING))

    def formulas(self) -> Iterator[tuple[str, Formula, tuple[str, ...]]]:
        """Each formula that is not a parameter's: where it is, its text, and the names of a row that it may use."""
        for key in ("playback_s", "frames", "first_chunk_frames"):
            yield key, getattr(self, key) or 0, ()
        for step in self.stages:
            for key in ("units", "max_replicas", *ROW_NAMES, "time_s", "price", "input_tokens", "output_tokens"):
                row_names = ROW_NAMES.get(key, ()) if step.uses_gpus else ()
                yield f"stage {step.name!r}: {key}", getattr(step, key) or 0, row_names
            for key in step.naive.keys() - {"grow"}:
                yield f"stage {step.name!r}: naive {key}", step.naive[key] or 0, ()
        for name, variant in self.variants.items():
            for label, choice in variant.choices.items():
                for target, formula in (*choice.set.items(), *choice.multiply.items()):
                    yield f"variant {name!r}: choice {label!r}: {target}", formula, ()

    def parameters_in_use(self) -> set[str]:
        """Those that a variant sets or on which some figure depends."""
        pending = [name for _, formula, _ in self.formulas() for name in names_in(formula)]
        pending += [name for one in self.variants.values() for choice in one.choices.values() for name in choice.set]
        used = set()
        while pending:
            if (name := pending.pop()) in self.parameters and name not in used:
                used.add(name)
                pending += names_in(self.parameters[name])
        return used


def linked(description: Description, base_rows: Sequence[Measurement] = ()) -> Description:
    """With every name that refers to a stage, a GPU, a parameter or a price list checked, and spelt one way."""
    stages.check_distinct((step.name for step in description.stages), "stages")
    profiles, lists = _linked_rows(description, base_rows), _price_lists(description.gpus)
    unlisted = {row.gpu: None for row in profiles if row.gpu not in description.gpus}
    pricing = pick(description.pricing, PRICING, lists) if description.pricing else next(iter(lists), None)
    gpus, variants = description.gpus | parse_gpus(unlisted, "gpus"), _linked_variants(description)
    for name, formula in description.parameters.items():
        check_names(formula, f"parameter {name}", description.parameters)
    for what, formula, row_names in description.formulas():
        check_names(formula, what, (*description.parameters, *row_names))
    return replace(description, profiles=profiles, pricing=pricing, gpus=gpus, variants=variants)


def _linked_rows(description: Description, base_rows: Sequence[Measurement]) -> tuple[Measurement, ...]:
    """The rows of the stages on GPUs, with the description's own in place of the base's for the same replica."""
    on_gpus, gpus = [step.name for step in description.stages if step.uses_gpus], list(description.gpus)
    written = dict.fromkeys(row.stage for row in (*base_rows, *description.profiles))
    folded = {fold(name): name for name in on_gpus}
    stage_of = {name: folded.get(fold(name)) for name in written}
    kept: dict[tuple[str, str, int], Measurement] = {}
    for rows in (base_rows, description.profiles):
        own: dict[tuple[str, str, int], Measurement] = {}
        for row in rows:
            if (stage := stage_of[row.stage]) is None:
                continue
            if (twin := own.setdefault((stage, stages.listed_gpu(row.gpu, gpus), row.devices), row)) is not row:
                raise InputError(
                    f"stage {row.stage!r} has rows for {row.devices}x{twin.gpu} and {row.devices}x{row.gpu}, which "
                    "are one GPU: keep one, or list two names under gpus to tell them apart"
                )
        kept |= own
    if len(kept) > stages.MAX_ROWS:
        raise InputError(f"the profiles may have at most {stages.MAX_ROWS:,} rows, not {len(kept):,} with the base's")
    measured = (step.name for step in description.stages if step.uses_gpus and not step.model)
    if name := next((name for name in measured if name not in stage_of.values()), None):
        spare = [other for other, stage in stage_of.items() if stage is None]
        advice = hint(name, spare) or ": add one, or give the stage a time_s if it uses no GPU, or a model"
        raise InputError(f"stage {name!r} has no row in profiles{advice}")
    return tuple(replace(row, stage=stage, gpu=gpu) for (stage, gpu, _), row in kept.items())


def _linked_variants(description: Description) -> dict[str, Variant]:
    parameters, steps = description.parameters, [step.name for step in description.stages]
    on_gpus = [step.name for step in description.stages if step.uses_gpus]
    variants, setter_of = {}, dict[str, str]()
    for name, variant in description.variants.items():
        if spelling(name, (PRICING, *parameters)):
            raise InputError(f"{name!r} names both a variant and a parameter or the price list: rename one")
        choices = {}
        for label, choice in variant.choices.items():
            with naming(f"variant {name!r}: choice {label!r}"):
                hosts = {pick(one, "a GPU stage under fuse", on_gpus): host for one, host in choice.fuse.items()}
                choices[label] = Choice(
                    set={pick(one, "a parameter under set", parameters): text for one, text in choice.set.items()},
                    drop=tuple(pick(one, "a stage under drop", steps) for one in choice.drop),
                    multiply={pick(one, "a stage under multiply", steps): by for one, by in choice.multiply.items()},
                    fuse={
                        one: pick(host, f"the stage that {one!r} is fused into", [it for it in on_gpus if it != one])
                        for one, host in hosts.items()
                    },
                )
                changed = {*choices[label].multiply, *choices[label].fuse, *choices[label].fuse.values()}
                if llms := [step.name for step in description.stages if step.model and step.name in changed]:
                    raise InputError(f"{llms[0]!r} names a model, so it cannot be multiplied or fused: set its tokens")
            for parameter in choices[label].set:
                if (other := setter_of.setdefault(parameter, name)) != name:
                    raise InputError(f"the variants {other!r} and {name!r} both set {parameter}: only one may")
        variants[name] = replace(variant, choices=choices)
    return variants
