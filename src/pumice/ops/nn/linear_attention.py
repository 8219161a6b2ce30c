"""Attention whose memory is one matrix for each head, which every token updates."""

from pumice.graph.loops import repeat
from pumice.graph.value import Value, full
from pumice.ops.arithmetic import exp
from pumice.ops.indexing import take
from pumice.ops.linalg.matmul import matmul, transpose


def linear_attention(
    queries: Value,
    keys: Value,
    values: Value,
    state: Value,
    decay: Value | None = None,
    rate: Value | None = None,
    *,
    history: bool = False,
) -> tuple[Value, ...]:
    """The last state, what the queries read, and with `history` every state.

    `state` is [..., key features, value features]. The others are [time, ..., rows, features], and
    only queries have more than one row. `decay` is a logarithm. With `rate`, the state moves that
    far towards giving the value for the key (the delta rule); without, their product is added.
    """
    length = queries.shape[0]
    if length == 0:
        shapes = (*queries.shape[:-1], state.shape[-1]), (0, *state.shape)
        return state, *(full(shape, 0, state.dtype) for shape in shapes[: 1 + history])

    def step(time: Value, states: list[Value]) -> tuple[list[Value], list[Value]]:
        (memory,) = states
        query, key, value = (take(x, time, 0) for x in (queries, keys, values))
        if decay is not None:
            memory = memory * transpose(take(exp(decay), time, 0))
        if rate is not None:
            value = take(rate, time, 0) * (value - matmul(key, memory))
        memory = memory + transpose(key) * value
        return [memory], [matmul(query, memory), memory][: 1 + history]

    (last,), stacks = repeat(length, [state], step)
    return last, *stacks
