"""Matches a node to its op's function. The function's signature is the op's schema."""

import inspect
import keyword
import types
import typing
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from opweave.graph.ir import GraphBuilder, Value


@dataclass(frozen=True)
class Site:
    """Where an op is used. A lowering gets it through a keyword parameter annotated with this class."""

    builder: GraphBuilder
    results: Sequence[Value | None]
    """The node's outputs as the file declares them. They are descriptions, not operands."""

    @property
    def result(self) -> Value:
        return self.results[0] or Value()


@dataclass(frozen=True)
class Group:
    """Attributes that several ops share. A parameter annotated `Annotated[T, Group(make)]` gets `make(**those)`."""

    make: Callable[..., Any]


@dataclass(frozen=True)
class _EveryName:
    def __contains__(self, name: object) -> bool:
        return True


ANY_ATTRIBUTE: Container[str] = _EveryName()
"""As `ignored`, for a format whose nodes carry types, counts and hints that few ops need."""


@cache
def _signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function, eval_str=True)


def bind(
    function: Callable[..., Any],
    inputs: Sequence[Value | None],
    attributes: Mapping[str, Any],
    site: Site,
    ignored: Container[str] = (),
) -> inspect.BoundArguments:
    """The function's arguments for a node. An attribute that it does not name is an error, unless it is `ignored`."""
    signature = _signature(function)
    unbound = {_identifier(name): value for name, value in attributes.items()}
    keywords = _bind_attributes(function, unbound, site)
    if unknown := [name for name in unbound if name not in ignored]:
        raise TypeError(f"it has no attribute '{unknown[0]}'")
    positional = [p for p in signature.parameters.values() if p.kind < p.KEYWORD_ONLY]
    bound = signature.bind(*_bind_inputs(positional, inputs), **keywords)
    bound.apply_defaults()
    return bound


def _bind_inputs(parameters: list[inspect.Parameter], inputs: Sequence[Value | None]) -> list[Any]:
    named = [p for p in parameters if p.kind is not p.VAR_POSITIONAL]
    given = list(inputs)
    while given and given[-1] is None:
        given.pop()
    if len(given) > len(named) == len(parameters):
        raise TypeError(f"it takes at most {len(named)} inputs, and has {len(given)}")
    given += [None] * (len(named) - len(given))
    for index, parameter in enumerate(named):
        if given[index] is None:
            if parameter.default is parameter.empty:
                raise TypeError(f"its input {index} ({parameter.name}) is missing")
            given[index] = parameter.default
    return given


def _bind_attributes(function: Callable[..., Any], unbound: dict[str, Any], site: Site) -> dict[str, Any]:
    """The function's keyword arguments, which are taken out of `unbound`."""
    bound: dict[str, Any] = {}
    for name, parameter in _signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            bound.update(unbound)
            unbound.clear()
        elif parameter.kind is not parameter.KEYWORD_ONLY:
            continue
        elif parameter.annotation is Site:
            bound[name] = site
        elif isinstance(group := getattr(parameter.annotation, "__metadata__", [None])[0], Group):
            bound[name] = group.make(**_bind_attributes(group.make, unbound, site))
        elif name in unbound:
            try:
                bound[name] = _convert(unbound.pop(name), parameter.annotation)
            except TypeError as error:
                raise TypeError(f"its attribute '{name}' {error}") from None
        elif parameter.default is parameter.empty:
            raise TypeError(f"its attribute '{name}' is missing")
    return bound


def _identifier(attribute: str) -> str:
    return attribute.replace(".", "_") + "_" * keyword.iskeyword(attribute)


_ACCEPTED: dict[Any, tuple[type, ...]] = {int: (int,), float: (int, float), bool: (int,), str: (str,)}


def _convert(value: Any, annotation: Any) -> Any:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        options = [option for option in arguments if option is not type(None)]
        return _convert(value, options[0]) if len(options) == 1 else value
    if origin is typing.Literal:
        if value not in arguments:
            raise TypeError(f"is {value!r}, not one of {', '.join(map(str, arguments))}")
    elif origin in (Sequence, list):
        if not isinstance(value, list | tuple | np.ndarray):
            raise TypeError(f"is {value!r}, not a list")
        return [_convert(item, arguments[0]) for item in (value.tolist() if isinstance(value, np.ndarray) else value)]
    elif annotation in _ACCEPTED:
        if not isinstance(value, _ACCEPTED[annotation]) or (annotation is bool and value not in (0, 1)):
            raise TypeError(f"is {value!r}, not {'0 or 1' if annotation is bool else f'of type {annotation.__name__}'}")
        return annotation(value)
    return value
