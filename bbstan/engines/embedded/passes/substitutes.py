"""Equivalents in Stan, from substitutes.stan, for the functions that stanli lacks."""

from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

from bbstan.engines.embedded import mir
from bbstan.engines.embedded.mir import Leaf
from bbstan.engines.embedded.passes.dependence import Dependence
from bbstan.engines.embedded.stanc import translate_program
from bbstan.engines.protocol import UnsupportedProgramError

_PREFIX = "bb_"
_HELPERS = {"bb_positive", "bb_category"}


@cache
def _read_definitions() -> str:
    return Path(__file__).with_suffix(".stan").read_text(encoding="utf-8")


@cache
def has_substitute(name: str) -> bool:
    return f" {_PREFIX}{name}(" in _read_definitions() and _PREFIX + name not in _HELPERS


@cache
def _load_overloads() -> dict[str, list[mir.Function]]:
    """Calls between substitutes are relabelled as calls of Stan's functions, which `find_substitute` resolves."""
    overloads = defaultdict(list)
    for function in translate_program(f"functions {{ {_read_definitions()} }}").functions:
        overloads[function.name].append(function)
        for node in mir.list_expressions(function.body):
            if isinstance(node, mir.Call) and node.library == mir.Library.USER:
                node.library = mir.Library.INTERNAL
    return overloads


def find_substitute(call: mir.Call) -> tuple[mir.Function, mir.Call] | None:
    """Return the function that replaces this call of Stan's library, and the call with promoted arguments."""
    if call.library == mir.Library.INTERNAL and call.name.startswith(_PREFIX):
        name = call.name
    elif call.library == mir.Library.STAN and has_substitute(call.name):
        name = _PREFIX + call.name
    else:
        return None
    overloads = _load_overloads()[name]
    for function in overloads:
        if arguments := _promote_arguments(call, function):
            return function, replace(call, arguments=arguments)
    if (
        name.endswith("_rng")
        and call.type.array_rank == 1
        and all(t.is_scalar for t in overloads[0].argument_types)
    ):
        return _vectorize_generator(
            name,
            tuple(argument.type._replace(is_data=False, is_promoted=False) for argument in call.arguments),
            call.type.leaf,
        ), call
    raise UnsupportedProgramError(f"it lacks this signature of {call.name}")


def request_integer_sums(outputs: list[mir.Statement]) -> bool:
    """Relabel each sum of random integers as a call of its substitute, and return True if there is one to inline.

    stanli compiles such a sum only if it can bound the elements. Otherwise its interpreter runs all the outputs, up to
    100 times slower.
    """
    sums = [
        node
        for node in mir.list_expressions(outputs)
        if isinstance(node, mir.Call) and node.name == "sum" and node.arguments[0].type.leaf == Leaf.INT
    ]
    dependence = Dependence(outputs if sums else [])
    varying_sums = [call for call in sums if dependence.is_varying(call.arguments)]
    for call in varying_sums:
        call.library, call.name = mir.Library.INTERNAL, f"{_PREFIX}sum_integers"
    return bool(varying_sums)


def _promote_arguments(call: mir.Call, function: mir.Function) -> list[mir.Expression] | None:
    if len(call.arguments) != len(function.argument_types):
        return None
    arguments = []
    for argument, formal in zip(call.arguments, function.argument_types, strict=True):
        actual = argument.type
        if (actual.leaf, formal.leaf) == (Leaf.INT, Leaf.REAL):
            actual = actual._replace(leaf=Leaf.REAL, is_promoted=True)
        if (actual.leaf, actual.array_rank) != (formal.leaf, formal.array_rank):
            return None
        arguments.append(replace(argument, type=actual))  # type: ignore[type-var]
    return arguments


@cache
def _vectorize_generator(name: str, argument_types: tuple[mir.Type, ...], result_leaf: Leaf) -> mir.Function:
    """Return a function that calls the scalar generator `name` for each element of its container arguments."""
    arguments = [mir.Variable(f"argument{index}", value) for index, value in enumerate(argument_types)]
    size, *other_sizes = (mir.Call("num_elements", [a], mir.INT) for a in arguments if not a.type.is_scalar)
    index = [mir.Call("IndexSingle", [mir.Variable("n", mir.INT)], mir.NO_TYPE)]
    elements = [
        a if a.type.is_scalar else mir.Indexed(a, index, mir.INT if a.type.leaf == Leaf.INT else mir.REAL)
        for a in arguments
    ]
    message = mir.Literal(f"{name.removeprefix(_PREFIX)}: the sizes of its arguments must match", mir.REAL)
    draws = mir.Variable("draws", mir.Type(result_leaf, array_rank=1))
    draw = mir.Call(name.removeprefix(_PREFIX), elements, mir.Type(result_leaf))
    declaration = mir.declare_variable(draws)
    declaration.sized_type.sizes = [size]
    body: list[mir.Statement] = [
        *(
            mir.If(
                mir.create_call("NEquals__", mir.INT, other_size, size),
                [mir.CallStatement("FnReject", [message])],
            )
            for other_size in other_sizes
        ),
        declaration,
        mir.For("n", mir.create_int(1), size, [mir.Assign(draws.name, draw, index)]),
        mir.Return(draws),
    ]
    return mir.Function(name, [argument.name for argument in arguments], argument_types, body)
