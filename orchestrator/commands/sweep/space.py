"""A search space: dotted job keys, each with a list of values or one of Ray Tune's distributions."""

import inspect
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pydantic_core

from orchestrator.spec.errors import JobError, did_you_mean
from orchestrator.spec.job import Job
from orchestrator.spec.keys import all_keys

MOST_TRIALS = 10_000
_DISTRIBUTIONS = (
    *("uniform", "quniform", "loguniform", "qloguniform"),
    *("randint", "qrandint", "lograndint", "qlograndint"),
    *("randn", "qrandn"),
)
_LISTS = ("choice", "grid_search")
_DRAWS_FOR_A_NEW_POINT = 1000

Point = dict[str, Any]


@dataclass(frozen=True)
class Space:
    axes: dict[str, Any]
    """A list, or a `ray.tune.search.sample.Domain`."""

    @classmethod
    def of(cls, given: Any) -> "Space":
        axes = dict(_axes(given, prefix="")) if isinstance(given, Mapping) else {}
        if not axes:
            raise JobError("the space names no key to search. Give one such as {train.learning_rate: [1e-4, 1e-3]}.")
        for key in axes:
            if key in ("output", "output.path"):
                raise JobError(f"the space: {key} cannot be searched, as each trial gets a folder in the sweep's.")
        return cls(axes)

    @property
    def size(self) -> float:
        return math.prod(len(axis) if isinstance(axis, list) else math.inf for axis in self.axes.values())

    @property
    def first(self) -> Point:
        return {key: _landmarks(axis)[0] for key, axis in self.axes.items()}

    def landmarks(self) -> Iterator[Point]:
        """Yields every listed value and every bound, each with the first values of the other keys."""
        first = self.first
        return (first | {key: value} for key, axis in self.axes.items() for value in _landmarks(axis))

    def grid(self) -> list[Point]:
        return [dict(zip(self.axes, values, strict=True)) for values in product(*self.axes.values())]

    def draws(self, count: int, seed: int) -> list[Point]:
        """Draws different points, and fewer if the space has no more. A larger count begins with the same ones."""
        random = np.random.RandomState(seed)
        misses = 0
        points: dict[str, Point] = {}
        while len(points) < min(count, self.size) and misses < max(_DRAWS_FOR_A_NEW_POINT, 20 * len(points)):
            point = {key: _draw(axis, random) for key, axis in self.axes.items()}
            misses = misses + 1 if repr(point) in points else 0
            points[repr(point)] = point
        return list(points.values())

    def describe(self) -> dict[str, Any]:
        return {key: axis if isinstance(axis, list) else _describe(axis) for key, axis in self.axes.items()}


def describe_point(point: Point) -> str:
    return ", ".join(
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}" for key, value in point.items()
    )


def _axes(mapping: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, given in mapping.items():
        key = f"{prefix}{name}"
        if isinstance(given, Mapping) and not given.keys() & {*_DISTRIBUTIONS, *_LISTS}:
            _refuse_unknown_distribution(key, given)
            yield from _axes(given, f"{key}.")
        else:
            yield key, _axis(key, given)


def _refuse_unknown_distribution(key: str, given: Mapping[Any, Any]) -> None:
    """Below a key that has no keys of its own, a mapping can be nothing else."""
    keys = dict(all_keys(Job))
    name = next(iter(given), "")
    if key in keys and key != "model.config" and not any(other.startswith(f"{key}.") for other in keys):
        advice = did_you_mean(str(name), (*_DISTRIBUTIONS, *_LISTS))
        raise JobError(f"the space: {key} has no distribution '{name}'. {advice}")


def _axis(key: str, given: Any) -> Any:
    if isinstance(given, Mapping):
        if len(given) > 1:
            raise JobError(f"the space: {key} has more than a distribution. Write it as {{loguniform: [1e-5, 1e-3]}}.")
        ((name, arguments),) = given.items()
        if name in _LISTS:
            return _axis(key, arguments)
        return _distribution(key, name, arguments)
    if hasattr(given, "categories") and hasattr(given, "sample"):
        return _axis(key, given.categories)
    if hasattr(given, "get_sampler"):
        return _checked(key, given)
    values = list(given) if isinstance(given, list | tuple | range | np.ndarray) else [given]
    if not values:
        raise JobError(f"the space: {key} has no values. List some, or remove the key.")
    values = [_plain(key, value) for value in values]
    return list({repr(value): value for value in values}.values())  # each once, though it may be unhashable


def _distribution(key: str, name: str, arguments: Any) -> Any:
    from orchestrator.cluster.ray.search_algorithms import distribution  # it imports Ray

    make = distribution(name)
    try:
        if all(type(argument) in (int, float) for argument in arguments):
            return _checked(key, make(*arguments))
        problem = "they are not all numbers"
    except (TypeError, ValueError, ArithmeticError) as error:
        problem = str(error).rstrip(".")
    names = ", ".join(name for name in inspect.signature(make).parameters if name != "base")
    raise JobError(f"the space: {key}: {name} takes [{names}], and cannot use {arguments}: {problem}.")


def _checked(key: str, domain: Any) -> Any:
    if not hasattr(domain, "lower"):
        raise JobError(f"the space: {key} is drawn by a function, which cannot be recorded. List its values.")
    if domain.lower >= domain.upper:
        raise JobError(f"the space: {key} has a lower bound that is not below its upper bound. Swap them.")
    return domain


def _plain(key: str, value: Any) -> Any:
    """Gives the value as it will be read back from the sweep's record."""
    try:
        return pydantic_core.to_jsonable_python(value.item() if isinstance(value, np.generic) else value)
    except pydantic_core.PydanticSerializationError:
        kind = type(value).__name__
        raise JobError(
            f"the space: {key} lists a {kind}, which cannot be recorded. List paths or plain values."
        ) from None


def _draw(axis: Any, random: np.random.RandomState) -> Any:
    if isinstance(axis, list):
        return axis[random.randint(len(axis))]
    return np.asarray(axis.sample(random_state=random)).item()


def _landmarks(axis: Any) -> list[Any]:
    if isinstance(axis, list):
        return axis
    drawn = _draw(axis, np.random.RandomState(0))
    if not math.isfinite(axis.upper - axis.lower):
        return [drawn]
    if hasattr(axis.get_sampler(), "q"):  # a bound need not be one of the multiples
        return [drawn]
    # Tune leaves out the upper bound of whole numbers, and all but never draws a bound of others.
    if isinstance(drawn, int):
        return [axis.lower, axis.upper - 1]
    return [math.nextafter(axis.lower, math.inf), math.nextafter(axis.upper, -math.inf)]


def _describe(domain: Any) -> str:
    def sampler_of(sampler: Any) -> str:
        settings = (sampler_of(value) if hasattr(value, "sample") else str(value) for value in vars(sampler).values())
        return f"{type(sampler).__name__.lstrip('_')}({', '.join(settings)})"

    return f"{type(domain).__name__} from {domain.lower} to {domain.upper}, {sampler_of(domain.get_sampler())}"
