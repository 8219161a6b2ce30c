"""The optimisers. They compute in float32 or wider, and keep their state so."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from pumice import array as xp
from pumice import ops
from pumice.array.conversion import converted
from pumice.array.dtypes import kind
from pumice.array.lazy import execution
from pumice.array.ndarray import Array
from pumice.array.recording import record, record_many
from pumice.array.traces import tracing, trees
from pumice.core import dtypes
from pumice.core.dtypes import FLOAT32, FLOAT64, INT32, DType
from pumice.core.errors import ArgumentError, InputError, ShapeError
from pumice.graph.value import Value
from pumice.nn import checks
from pumice.nn.modules import is_parameter, named, parameters
from pumice.nn.schedules import Schedule

State: TypeAlias = dict[str, Array]
Decay: TypeAlias = float | Callable[[str, Array], float]

_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5


def _wide(x: Array) -> Array:
    return converted(x, dtypes.working(x.dtype))


def _sum(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def clip_by_norm(gradients: Any, limit: float) -> tuple[Any, Array]:
    """`gradients`, scaled down to a joint L2 norm of `limit` if theirs is more, and that norm."""
    limit, (leaves, tree) = checks.real("clip_by_norm", "limit", limit), trees.flatten(gradients)
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, Array) and kind(x.dtype) in "fc"}
    if not arrays:
        raise ArgumentError("clip_by_norm: there is no array of floats among the gradients")
    squares = ((_wide(x) * xp.conj(_wide(x))).real for x in arrays.values())
    norm = xp.sqrt(_sum(map(xp.sum, squares)))
    scale = xp.where(norm <= limit, 1, limit / norm)
    scaled = {i: converted(_wide(x) * scale, x.dtype) for i, x in arrays.items()}
    return trees.unflatten(tree, (scaled.get(i, x) for i, x in enumerate(leaves))), norm


class Optimizer(trees.Container):
    """`rate` is a number or a schedule. `weight_decay` may be a function of a name and a parameter.

    With `max_norm`, gradients are clipped as by `clip_by_norm`.
    """

    def __init__(
        self, model: Any, rate: float | Schedule, weight_decay: Decay, max_norm: float | None
    ) -> None:
        if not (found := parameters(model)):
            raise ArgumentError(f"{type(self).__name__}: the model has no arrays of ours to train")
        for x in found.values():
            checks.floats(self, x)
        self._dtype: DType = FLOAT64 if any(x.dtype == FLOAT64 for x in found.values()) else FLOAT32
        self._max_norm = None if max_norm is None else checks.real(self, "max_norm", max_norm)
        decays = (
            weight_decay(*x) if callable(weight_decay) else weight_decay for x in found.items()
        )
        self._decays = dict(
            zip(found, (checks.real(self, "weight_decay", x) for x in decays), strict=True)
        )
        firsts = {id(x): name for name, x in found.items()}
        self._owners = {name: firsts[id(x)] for name, x in named(model, is_parameter).items()}
        self._schedule = rate if callable(rate) else None
        self.steps = xp.zeros((), INT32)
        """The number of updates so far."""
        self.state = {name: self._start(name, _wide(x)) for name, x in found.items()}
        self.fixed_rate = None if callable(rate) else self._number(rate)
        execution.compute(x.node for x in trees.flatten(self)[0] if isinstance(x, Array))

    def _number(self, rate: float) -> Array:
        return xp.asarray(checks.real(self, "rate", rate), self._dtype)

    @property
    def rate(self) -> Array:
        """That of the next update. Unless it follows a schedule, it can be set, under `jit` too."""
        if self._schedule is None:
            return xp.copy(self.fixed_rate)
        rate = xp.asarray(self._schedule(converted(self.steps, self._dtype)), self._dtype)
        checks.require_shape("a schedule's rate", rate)
        return rate

    @rate.setter
    def rate(self, rate: float | Array) -> None:
        if self.fixed_rate is None:
            raise InputError(f"{type(self).__name__}: its rate follows a schedule")
        self.fixed_rate[...] = rate if isinstance(rate, Array) else self._number(rate)

    def _start(self, name: str, x: Array) -> State:
        raise NotImplementedError

    def _moved(self, x: Array, g: Array, state: State, rate: Array, decay: float) -> Array:
        """The next `x`. It replaces the items of `state`."""
        raise NotImplementedError

    def update(self, model: Any, gradients: Any) -> None:
        """Assign to the parameters of `model`. One whose gradient is None stays as it is."""
        targets = named(model, lambda place: isinstance(place.leaf, Array))
        summed = self._summed(targets, named(gradients, is_parameter))
        if self._max_norm is not None:
            summed = clip_by_norm(summed, self._max_norm)[0]
        rate, changes = self.rate, [(self.steps, self.steps + 1)]
        for name, g in summed.items():
            x, state = targets[name], dict(self.state[name])
            wide = _wide(record(checks.fixed, x))
            moved = self._moved(wide, g, state, converted(rate, g.dtype), self._decays[name])
            changes += [(x, converted(moved, x.dtype))]
            changes += [(old, state[key]) for key, old in self.state[name].items()]
        if tracing.active.get() is None:
            execution.compute(new.node for _, new in changes)  # so that an error changes nothing
        for old, new in changes:
            xp.views.assign(old, new)

    def _summed(self, targets: dict[str, Array], gradients: dict[str, Array]) -> dict[str, Array]:
        """A parameter that the model has in several places gets the gradients of all."""
        title, terms = type(self).__name__, dict[str, list[Array]]()
        if not gradients:
            raise ArgumentError(f"{title}: there is no array among the gradients")
        for name, g in gradients.items():
            if name not in self._owners or name not in targets:
                raise InputError(
                    f"{title}: {name!r} has a gradient, but was no parameter when the optimiser "
                    "was made, or is none now"
                )
            if (g.shape, g.dtype) != ((x := targets[name]).shape, x.dtype):
                raise ShapeError(
                    f"{title}: {name!r} is {x.dtype} {x.shape}, its gradient {g.dtype} {g.shape}"
                )
            for part in self.state[self._owners[name]].values():
                if (part.shape, part.dtype) != (x.shape, dtypes.working(x.dtype)):
                    raise ShapeError(f"{title}: {name!r} has changed since the optimiser was made")
            terms.setdefault(self._owners[name], []).append(_wide(g))
        return {name: _sum(parts) for name, parts in terms.items()}


class SGD(Optimizer):
    """Weight decay is added to the gradient."""

    def __init__(
        self,
        model: Any,
        rate: float | Schedule,
        *,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: Decay = 0.0,
        max_norm: float | None = None,
    ) -> None:
        self._momentum, self._nesterov = checks.real(self, "momentum", momentum, 0, 1), nesterov
        super().__init__(model, rate, weight_decay, max_norm)

    def _start(self, name: str, x: Array) -> State:
        return {"velocity": xp.zeros_like(x)} if self._momentum else {}

    def _moved(self, x: Array, g: Array, state: State, rate: Array, decay: float) -> Array:
        g = g + decay * x if decay else g
        return x - rate * (_with_momentum(g, state, self._momentum, self._nesterov) if state else g)


def _with_momentum(g: Array, state: State, momentum: float, nesterov: bool) -> Array:
    state["velocity"] = velocity = momentum * state["velocity"] + g
    return g + momentum * velocity if nesterov else velocity


class Adam(Optimizer):
    """Weight decay is added to the gradient."""

    def __init__(
        self,
        model: Any,
        rate: float | Schedule = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        weight_decay: Decay = 0.0,
        max_norm: float | None = None,
    ) -> None:
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise ArgumentError(f"{type(self).__name__}: betas are two numbers, not {betas!r}")
        self._betas = [checks.real(self, "a beta", beta, 0, 1) for beta in betas]
        self._epsilon = checks.real(self, "epsilon", epsilon)
        super().__init__(model, rate, weight_decay, max_norm)

    def _start(self, name: str, x: Array) -> State:
        return {"mean": xp.zeros_like(x), "square": xp.zeros_like(x)}

    def _moved(self, x: Array, g: Array, state: State, rate: Array, decay: float) -> Array:
        return x - rate * self._direction(g + decay * x if decay else g, state)

    def _direction(self, g: Array, state: State) -> Array:
        betas, epsilon = tuple(map(float, self._betas)), float(self._epsilon)
        direction, state["mean"], state["square"] = record_many(
            _adam, g, state["mean"], state["square"], self.steps, betas=betas, epsilon=epsilon
        )
        return direction


def _adam(
    g: Value, mean: Value, square: Value, steps: Value, *, betas: tuple[float, ...], epsilon: float
) -> tuple[Value, Value, Value]:
    """In the graph, so that all parameters share the two corrections for the start at zero."""
    count = ops.convert(steps + 1, g.dtype)
    logs = (math.log(beta) if beta else -math.inf for beta in betas)
    first, second = (-1 / ops.elementwise("expm1", count * log) for log in logs)
    mean = mean + (g - mean) * (1 - betas[0])
    square = square * betas[1] + g * g * (1 - betas[1])
    return mean * first / (ops.elementwise("sqrt", square * second) + epsilon), mean, square


class AdamW(Adam):
    """Weight decay shrinks the parameter itself."""

    def __init__(
        self,
        model: Any,
        rate: float | Schedule = 1e-3,
        *,
        weight_decay: Decay = 0.01,
        **options: Any,
    ) -> None:
        super().__init__(model, rate, weight_decay=weight_decay, **options)

    def _moved(self, x: Array, g: Array, state: State, rate: Array, decay: float) -> Array:
        direction = self._direction(g, state)
        return x - rate * (direction + decay * x if decay else direction)


def _is_matrix(name: str, x: Array) -> bool:
    return x.ndim >= 2


class Muon(AdamW):
    """Moves each matrix by its momentum, made nearly orthogonal, and all else as `AdamW` does.

    `matrices` picks them, from a name and a parameter; the axes after the first count as one. Steps
    are scaled to the size of AdamW's, so that one rate serves both.
    """

    def __init__(
        self,
        model: Any,
        rate: float | Schedule = 1e-3,
        *,
        momentum: float = 0.95,
        nesterov: bool = True,
        matrices: Callable[[str, Array], bool] = _is_matrix,
        **options: Any,
    ) -> None:
        self._momentum, self._nesterov = checks.real(self, "momentum", momentum, 0, 1), nesterov
        self._matrices = matrices
        super().__init__(model, rate, **options)

    def _start(self, name: str, x: Array) -> State:
        if _is_matrix(name, x) and x.size and self._matrices(name, x):
            return {"velocity": xp.zeros_like(x)}
        return super()._start(name, x)

    def _direction(self, g: Array, state: State) -> Array:
        if "velocity" not in state:
            return super()._direction(g, state)
        rows = xp.reshape(_with_momentum(g, state, self._momentum, self._nesterov), (len(g), -1))
        turned = _orthogonalized(rows.T).T if len(rows) > rows.shape[1] else _orthogonalized(rows)
        return xp.reshape(turned * (0.2 * math.sqrt(max(rows.shape))), g.shape)


def _orthogonalized(x: Array) -> Array:
    """Drives the singular values of a wide matrix to about 1."""
    x, (a, b, c) = x / xp.maximum(xp.sqrt(xp.sum(x * x)), 1e-7), _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x
