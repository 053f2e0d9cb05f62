"""The parameters and variants of a description: their values, and changes to them."""

from collections.abc import Collection, Mapping
from graphlib import CycleError, TopologicalSorter

from msgspec.structs import replace

from loadmaster.errors import InputError
from loadmaster.serving.workflow.fields import spelling
from loadmaster.serving.workflow.formulas import check_names, evaluate, names_in, parse_formula
from loadmaster.serving.workflow.spec import PRICING, Description, Variant
from loadmaster.serving.workflow.variants import pick
from loadmaster.units import shown
from loadmaster.words import nearest


def parameter_values(description: Description) -> dict[str, float]:
    """Each parameter's value under the chosen variants, in the order of the file."""
    formulas = dict(description.parameters)
    for variant in description.variants.values():
        formulas |= variant.choices[variant.default].set
    try:
        order = list(TopologicalSorter({name: names_in(formula) for name, formula in formulas.items()}).static_order())
    except CycleError as error:
        raise InputError(f"a parameter depends on itself: {' needs '.join(reversed(error.args[1]))}") from None
    values: dict[str, float] = {}
    for name in order:
        values[name] = evaluate(formulas[name], f"parameter {name}", values)
    return {name: values[name] for name in formulas}


def with_settings(description: Description, settings: Mapping[str, object]) -> Description:
    """The description with these parameters' values and these variants' choices as its own."""
    parameters, choices, chosen = dict(description.parameters), description.choices, description.chosen
    known = [*parameters, *choices]
    given: set[str] = set()
    for written, value in settings.items():
        name = spelling(written, known)
        if name is None:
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
    variants = {
        name: replace(leaving_alone(variant, given), default=chosen[name])
        for name, variant in description.variants.items()
    }
    return replace(description, parameters=parameters, variants=variants, pricing=chosen.get(PRICING))


def leaving_alone(variant: Variant, parameters: Collection[str]) -> Variant:
    """A variant that no longer sets these parameters, since a value that the user gave comes first."""
    choices = {
        label: replace(choice, set={name: value for name, value in choice.set.items() if name not in parameters})
        for label, choice in variant.choices.items()
    }
    return replace(variant, choices=choices)


def parameters_in_use(description: Description) -> set[str]:
    """Those that a variant sets or on which some figure depends."""
    pending = [name for _, formula, _ in description.formulas() for name in names_in(formula)]
    for variant in description.variants.values():
        pending += [name for choice in variant.choices.values() for name in choice.set]
    used = set()
    while pending:
        if (name := pending.pop()) in description.parameters and name not in used:
            used.add(name)
            pending += names_in(description.parameters[name])
    return used
