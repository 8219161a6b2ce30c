"""The optimisers. They compute in float32 or wider, and keep their state so."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pumice import array as xp
from pumice import ops
from pumice.array.core import views
from pumice.array.core.conversion import converted
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record, record_many
from pumice.array.lazy import execution
from pumice.array.lazy.floats import FloatTracer
from pumice.array.transforms import trees
from pumice.array.transforms.parameters import Holder, is_array, is_parameter, named, parameters
from pumice.core import dtypes
from pumice.core.dtypes import FLOAT32, FLOAT64, INT32, DType, is_16_bit_float
from pumice.core.errors import ArgumentError, InputError, ShapeError
from pumice.graph.value import Value
from pumice.nn import checks
from pumice.nn.modules import draw_apart
from pumice.nn.scaling import LossScaler
from pumice.nn.schedules import Schedule
from pumice.ops.arithmetic import equal
from pumice.ops.nn import optimizers as rules
from pumice.ops.rounding import as_stored

State: TypeAlias = dict[str, Array]
Decay: TypeAlias = float | Callable[[str, Array], float]

_ATTRIBUTES = ("rate", "fixed_rate", "steps", "counts", "state", "masters")
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5


def _wide(x: Array) -> Array:
    return converted(x, dtypes.working(x.dtype))


def _followed(x: Value, master: Value) -> Value:
    """An element that is not its master rounded has been assigned to, and replaces that.

    Comparing values sees assignments under `jit` too, and spares the elements that clipping or
    pruning left alone.
    """
    x, master = checks.fixed(x), checks.fixed(master)
    wide, rounded = (ops.convert(y, master.dtype) for y in (x, ops.cast(master, x.dtype)))
    return ops.where(equal(wide, rounded), master, wide)


def _sum(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def clip_by_norm(gradients: Any, limit: float) -> tuple[Any, Array]:
    """`gradients`, scaled down to a joint L2 norm of `limit` if theirs is more, and that norm."""
    limit = checks.real("clip_by_norm", "limit", limit)
    parts, tree = trees.flatten(gradients)
    given = {id(x): xp.asarray(x) for x in parts if isinstance(x, Array | np.ndarray)}
    if not given:
        raise ArgumentError("clip_by_norm: there is no array among the gradients")
    wide = {key: _wide(checks.floats("clip_by_norm", x)) for key, x in given.items()}
    norm = xp.sqrt(_sum(xp.sum(x * x) for x in wide.values()))
    scale = xp.where(norm <= limit, 1, limit / norm)
    scaled = {key: converted(x * scale, given[key].dtype) for key, x in wide.items()}
    return trees.unflatten(tree, (scaled.get(id(x), x) for x in parts)), norm


class ParameterStep(NamedTuple):
    """What the update of one parameter needs."""

    number: int
    rate: Array
    decay: float
    state: State
    """The update replaces its items."""


class Optimizer(Holder):
    """`rate` is a number or a schedule. `weight_decay` may be a function of a name and a parameter.

    With `max_norm`, gradients are clipped as by `clip_by_norm`. With `master_weights`, a 16-bit
    parameter is updated in a float32 copy, so that steps below its precision add up.
    """

    def __init__(
        self,
        model: Any,
        rate: float | Schedule,
        weight_decay: Decay,
        max_norm: float | None,
        master_weights: bool,
    ) -> None:
        if not (found := parameters(model)):
            raise ArgumentError(f"{type(self).__name__}: the model has no Pumice arrays to train")
        draw_apart(model)
        self._decays: dict[str, float] = {}
        for name, x in found.items():
            checks.floats(self, x)
            decay = weight_decay(name, x) if callable(weight_decay) else weight_decay
            self._decays[name] = checks.real(self, "weight_decay", decay)
        self._dtype: DType = FLOAT64 if any(x.dtype == FLOAT64 for x in found.values()) else FLOAT32
        self._max_norm = None if max_norm is None else checks.real(self, "max_norm", max_norm)
        firsts = {id(x): name for name, x in found.items()}
        self._owners = {name: firsts[id(x)] for name, x in named(model, is_parameter).items()}
        self._schedule = rate if callable(rate) else None
        self.steps = xp.zeros((), INT32)
        """The number of updates so far."""
        self.counts = xp.zeros(len(found), INT32)
        """For each parameter, those in which it had a gradient."""
        self.state = {name: self._start(name, _wide(x)) for name, x in found.items()}
        self._keeps_masters = master_weights
        self.masters = {
            n: _wide(x) for n, x in found.items() if master_weights and is_16_bit_float(x.dtype)
        }
        """Each counts only in the elements where it rounds to its parameter."""
        self.fixed_rate = None if callable(rate) else self._number(rate)
        execution.compute(x.node for x in named(self, is_array).values())

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and name not in _ATTRIBUTES:
            raise ArgumentError(f"{type(self).__name__} has no setting {name!r}; it has `rate`")
        super().__setattr__(name, value)

    def _number(self, rate: Any) -> Array:
        is_traced = isinstance(rate, Array | FloatTracer)
        return xp.asarray(rate if is_traced else checks.real(self, "rate", rate), self._dtype)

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
        self.fixed_rate[...] = self._number(rate)

    def _start(self, name: str, x: Array) -> State:
        raise NotImplementedError

    def _moved(self, x: Array, g: Array, step: ParameterStep) -> Array:
        raise NotImplementedError

    def update(self, model: Any, gradients: Any, *, scaler: LossScaler | None = None) -> None:
        """Assign to the parameters of `model`. One that has no gradient stays as it is.

        With a `scaler`, the gradients are those of a loss that it scaled.
        """
        if not isinstance(scaler, LossScaler | None):
            raise ArgumentError(f"{type(self).__name__}: scaler is a LossScaler, not {scaler!r}")
        targets = named(model, is_array)
        summed = self._summed(targets, gradients, rounds=scaler is not None)
        if scaler is None:
            views.assign_all(self._changes(targets, summed))
            return
        summed = {name: scaler.unscaled(g) for name, g in summed.items()}
        is_finite = functools.reduce(operator.and_, (xp.isfinite(g).all() for g in summed.values()))
        changes = [(x, xp.where(is_finite, new, x)) for x, new in self._changes(targets, summed)]
        views.assign_all(changes + scaler._changes(is_finite))

    def _changes(
        self, targets: dict[str, Array], summed: dict[str, Array]
    ) -> list[tuple[Array, Array]]:
        if self._max_norm is not None:
            summed = clip_by_norm(summed, self._max_norm)[0]
        rate, taking = self.rate, tuple(name in summed for name in self.state)
        changes = [(self.steps, self.steps + 1)]
        changes += [(self.counts, record(_counted, self.counts, taking=taking))]
        for number, (name, state) in enumerate(self.state.items()):
            if (g := summed.get(name)) is not None:
                x, decay = targets[name], self._decays[name]
                step = ParameterStep(number, converted(rate, g.dtype), decay, dict(state))
                if (master := self.masters.get(name)) is None:
                    moved = self._moved(_wide(record(checks.fixed, x)), g, step)
                else:
                    moved = self._moved(record(_followed, x, master), g, step)
                    changes += [(master, moved)]
                changes += [(x, converted(moved, x.dtype))]
                changes += [(old, step.state[key]) for key, old in state.items()]
        return changes

    def _summed(self, targets: dict[str, Array], gradients: Any, rounds: bool) -> dict[str, Array]:
        """An array that a dict has in several places gets the gradients of all."""
        title, terms = type(self).__name__, dict[str, dict[int, Array]]()
        given = named(gradients, lambda x: isinstance(x.item, Array | np.ndarray | np.generic))
        if not given or any(isinstance(x, Holder) for x in trees.flatten(gradients)[0]):
            raise ArgumentError(f"{title}: update takes the model, and then what `grad` gave")
        for name, g in given.items():
            if name not in self._owners or name not in targets:
                raise InputError(
                    f"{title}: {name!r} has a gradient, but was no parameter when the optimiser "
                    "was made. To unfreeze one later, make the optimiser before freezing it."
                )
            x, owner = targets[name], self._owners[name]
            if g.shape != x.shape or g.dtype not in (x.dtype, dtypes.working(x.dtype)):
                raise ShapeError(
                    f"{title}: {name!r} is {x.dtype} {x.shape}, its gradient {g.dtype} {g.shape}"
                )
            if not self._fits(owner, x):
                raise ShapeError(
                    f"{title}: {name!r} has changed since the optimiser was made. Convert a model "
                    "before making its optimiser."
                )
            term = xp.asarray(g)
            if rounds and is_16_bit_float(term.dtype):
                # Fused, it has float32's range. Whether it overflows must not depend on fusion.
                term = record(as_stored, term)
            terms.setdefault(owner, {})[id(g)] = _wide(term)
        return {name: _sum(parts.values()) for name, parts in terms.items()}

    def _fits(self, name: str, x: Array) -> bool:
        parts = [*self.state[name].values()]
        if name in self.masters:
            parts.append(self.masters[name])
        elif self._keeps_masters and is_16_bit_float(x.dtype):
            return False
        return all((y.shape, y.dtype) == (x.shape, dtypes.working(x.dtype)) for y in parts)


def _counted(counts: Value, *, taking: tuple[bool, ...]) -> Value:
    return checks.fixed(counts) + ops.constant(taking, INT32)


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
        master_weights: bool = True,
    ) -> None:
        self._momentum, self._nesterov = checks.real(self, "momentum", momentum, 0, 1), nesterov
        super().__init__(model, rate, weight_decay, max_norm, master_weights)

    def _start(self, name: str, x: Array) -> State:
        return {"velocity": xp.zeros_like(x)} if self._momentum else {}

    def _moved(self, x: Array, g: Array, step: ParameterStep) -> Array:
        g = g + step.decay * x if step.decay else g
        if self._momentum:
            g = _with_momentum(g, step.state, self._momentum, self._nesterov)
        return x - step.rate * g


def _with_momentum(g: Array, state: State, momentum: float, nesterov: bool) -> Array:
    direction, state["velocity"] = record_many(
        rules.momentum, g, state["velocity"], decay=momentum, nesterov=bool(nesterov)
    )
    return direction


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
        master_weights: bool = True,
    ) -> None:
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise ArgumentError(f"{type(self).__name__}: betas are two numbers, not {betas!r}")
        self._betas = [checks.real(self, "a beta", beta, 0, 1) for beta in betas]
        self._epsilon = checks.real(self, "epsilon", epsilon)
        super().__init__(model, rate, weight_decay, max_norm, master_weights)

    def _start(self, name: str, x: Array) -> State:
        return {"mean": xp.zeros_like(x), "square": xp.zeros_like(x)}

    def _moved(self, x: Array, g: Array, step: ParameterStep) -> Array:
        return x - step.rate * self._direction(g + step.decay * x if step.decay else g, step)

    def _direction(self, g: Array, step: ParameterStep) -> Array:
        state, settings = step.state, (*self._betas, self._epsilon)
        direction, state["mean"], state["square"] = record_many(
            _adam,
            g,
            state["mean"],
            state["square"],
            self.counts,
            number=step.number,
            settings=settings,
        )
        return direction


def _adam(
    g: Value, mean: Value, square: Value, counts: Value, *, number: int, settings: tuple[float, ...]
) -> tuple[Value, Value, Value]:
    """It takes all the counts, so that one kernel computes every parameter's bias corrections."""
    first, second, epsilon = settings
    taken = ops.convert(checks.fixed(counts) + 1, g.dtype)

    def correction(beta: float) -> Value:
        return ops.take(rules.bias_correction(beta, taken), ops.constant(number, INT32), 0)

    corrections = correction(first), correction(second)
    return rules.adam(g, mean, square, (first, second), corrections, epsilon)


class AdamW(Adam):
    """Weight decay shrinks the parameter itself."""

    def __init__(
        self,
        model: Any,
        rate: float | Schedule = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        weight_decay: Decay = 0.01,
        max_norm: float | None = None,
        master_weights: bool = True,
    ) -> None:
        super().__init__(
            model,
            rate,
            betas=betas,
            epsilon=epsilon,
            weight_decay=weight_decay,
            max_norm=max_norm,
            master_weights=master_weights,
        )

    def _moved(self, x: Array, g: Array, step: ParameterStep) -> Array:
        direction = self._direction(g, step)
        return x - step.rate * (direction + step.decay * x if step.decay else direction)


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

    def _direction(self, g: Array, step: ParameterStep) -> Array:
        if "velocity" not in step.state:
            return super()._direction(g, step)
        rows = xp.reshape(
            _with_momentum(g, step.state, self._momentum, self._nesterov), (len(g), -1)
        )
        turned = _orthogonalized(rows.T).T if len(rows) > rows.shape[1] else _orthogonalized(rows)
        return xp.reshape(turned * (0.2 * math.sqrt(max(rows.shape))), g.shape)


def _orthogonalized(x: Array) -> Array:
    """Drives the singular values of a wide matrix to about 1."""
    x, (a, b, c) = x / xp.maximum(xp.sqrt(xp.sum(x * x)), 1e-7), _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x
