"""The templates of groups whose anchor is a matmul, a convolution or attention."""

import itertools

from pumice import ops
from pumice.compiler.lower.members import Members, domain_of
from pumice.compiler.lower.nodes import is_thin
from pumice.compiler.lower.strips import in_strips
from pumice.core import algebra, dtypes, sizes
from pumice.core.algebra import Term, ravel, unravel
from pumice.core.sizes import terms
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply
from pumice.kernels import formula as f
from pumice.kernels.attention.template import FlashAttentionTemplate
from pumice.kernels.depthwise import DepthwiseTemplate
from pumice.kernels.matmul.matvec import MatvecTemplate
from pumice.kernels.matmul.template import MatmulTemplate
from pumice.kernels.rows import RowsTemplate
from pumice.lang.mma.tiles import Method
from pumice.ops.nn.windows import patches

_LEAST_TILED_WINDOW = 256


class Products:
    def __init__(self, members: Members, lanes: int) -> None:
        self.members, self.lanes = members, lanes
        self.writer, self.storage = members.writer, members.storage

    def attention(self, anchor: Value, attention: p.Attention) -> FlashAttentionTemplate:
        writer, ((*factors, values), further, ends) = self.writer, attention.split(anchor.inputs)
        *leading, rows, k_size = terms(factors[0].shape)
        count, features = terms((factors[1].shape[-1], values.shape[-1]))
        extents = {"row": rows, "column": count, "k": k_size, "feature": features}
        domain, (b, m, n, k, feature) = domain_of(batch=algebra.product(leading), **extents)
        *outer, head = batch = unravel(b, tuple(leading))
        places = zip(
            (*factors, values), [*[(m, k), (k, n)] * attention.products, (n, feature)], strict=True
        )
        *multiplied, value = (writer.load(x, (*batch, *at), operand=True) for x, at in places)
        ranges = tuple(writer.load(x, (*batch, m, 0)) for x in ends)
        leaves = [writer.add(f.Accumulator(i)) for i in range(attention.products)]
        leaves += [writer.load(x, (*batch, m, n)) for x in further]

        def written(score: p.Steps) -> int:
            known = list(leaves)
            for primitive, operands in score.steps:
                known.append(writer.operation(primitive, [known[i] for i in operands]))
            return known[score.result]

        score, plain = (
            written(attention.score),
            written(attention.plain) if attention.plain else None,
        )
        saved = [x for x in self.members.group.members if isinstance(x.primitive, p.RowStatistics)]
        self.members.steps |= dict.fromkeys([anchor, *saved], leaves[0])
        middle = (m, head) if attention.joins_heads else (head, m)
        writes = self.members.write(
            lambda _: ravel((*outer, *middle, feature), terms(anchor.shape))
        )
        statistics = tuple(
            writer.write(x, ravel((*batch, m, i), terms(x.shape)), writer.add(f.Accumulator(i)))
            for x, i in itertools.product([x for x in saved if writes.pop(x, None)], (0, 1))
        )
        method = self.storage.method(*(x.dtype for x in (*factors, values)))
        rounds = method is Method.FP16 and self.storage.is_half(anchor.dtype)
        return FlashAttentionTemplate(
            writer.finish(domain),
            tuple(multiplied),
            value,
            score,
            plain,
            tuple(writes.values()),
            method,
            Method.FP16 if rounds else Method.BF16X3,
            attention.zeros,
            ranges,
            statistics,
        )

    def _widened(self, pair: tuple[int, int], product: Value) -> tuple[int, int]:
        """Its operands in the dtype of its sums."""
        if product.dtype == product.inputs[0].dtype:
            return pair
        left, right = (self.writer.add(f.Convert(x, product.dtype, rounds=False)) for x in pair)
        return left, right

    def depthwise(self, anchor: Value, conv: p.Convolution) -> DepthwiseTemplate:
        (x, weights), window, writer = anchor.inputs, conv.window, self.writer
        (*lines, columns, channels), (*rows, taps) = terms(anchor.shape), window.extents
        depth, features = int(weights.shape[-2]), int(anchor.shape[-1]) // conv.groups
        extents = {"line": algebra.product(lines), "column": columns, "row": algebra.product(rows)}
        domain, (line, column, row, tap, k, n) = domain_of(**extents, tap=taps, k=depth, n=channels)
        place, offset = (*unravel(line, (*lines,)), column), (*unravel(row, (*rows,)), tap)
        channel = algebra.divide(n, features)[0] * depth + k
        picture = writer.load(apply(window, x), (*place, channel, *offset), operand=True)
        weight = writer.load(weights, (*offset, k, n), operand=True)
        pair = self._widened((picture, weight), anchor)
        self.members.steps[anchor] = writer.add(f.Accumulator(0))
        writes = tuple(
            self.members.write(lambda _: ravel((*place, n), terms(anchor.shape))).values()
        )
        along = window.strides[-1], window.dilations[-1]
        return DepthwiseTemplate(
            writer.finish(domain), *pair, writes, dtypes.working(anchor.dtype), *along, features
        )

    def matvec(self, anchor: Value, blocks: p.Unpack) -> MatvecTemplate:
        (left, right), writer, squared = _as_matrices(anchor), self.writer, None
        (batch, rows, _), (_, k_size, columns) = terms(left.shape), terms(right.shape)
        domain, (b, m, n, k) = domain_of(batch=batch, row=rows, column=columns, k=k_size)
        pair = writer.load(left, (b, m, k)), writer.load(right, (b, k, n))
        self.members.steps[anchor] = writer.add(f.Accumulator(0))
        for member in self.members.group.members:
            if isinstance(member.primitive, p.RowSquares):
                squared = writer.load(ops.reshape(member.inputs[0], left.shape), (b, m, k))
                self.members.steps[member] = writer.add(f.Accumulator(1))
        writes = tuple(
            self.members.write(lambda _: ravel((b, m, n), (batch, rows, columns))).values()
        )
        is_coarse = blocks.is_coarse and not self.storage.is_exact
        return MatvecTemplate(writer.finish(domain), *pair, squared, writes, is_coarse)

    def matmul(self, anchor: Value) -> MatmulTemplate | RowsTemplate:
        left, right = _as_matrices(anchor)
        (batch, rows, k_size), columns = terms(left.shape), sizes.term(right.shape[-1])
        is_conv = isinstance(anchor.primitive, p.Convolution)
        order = (1, 0, 2) if is_conv else (0, 1, 2)  # a convolution's groups lie inside its rows
        shape = tuple((batch, rows, columns)[axis] for axis in order)
        depth = 4 if self.storage.method(left.dtype) is Method.INT8 else 1
        strips = in_strips(right, self.lanes, depth) if self.lanes and right.folds else None
        is_packed = strips is not None and strips.folds  # it does not if padding makes up most
        few_rows, few_columns = is_thin(rows) and not is_packed, is_thin(columns)
        method, dtype = self.storage.method(left.dtype), dtypes.working(anchor.dtype)

        def operands(b: Term, m: Term, n: Term, k: Term, k_major: bool) -> tuple[int, int]:
            def load_left() -> int:
                return self.writer.load(left, (b, m, k), operand=True)

            def load_right() -> int:
                if k_major and right.folds:  # weights are packed as the kernel walks them
                    return self.writer.load(ops.transpose(right), (b, n, k), operand=True)
                if is_conv and right.folds:  # the filters of neighbouring groups, side by side
                    return self.writer.load(ops.permute(right, (1, 0, 2)), (k, b, n), operand=True)
                return self.writer.load(right, (b, k, n), operand=True)

            # The larger one is read first, since the first read decides how threads are laid out.
            return (load_right(), load_left()) if few_rows else (load_left(), load_right())

        if is_conv and batch == 1 and method in (Method.FP16, Method.INT8):
            # Each column would read every window again, which takes longer than a padded tile.
            few_columns &= columns == 1 or not algebra.is_below(_LEAST_TILED_WINDOW, k_size)
        if few_rows or few_columns or dtype.itemsize < 4 or dtype.kind == "u":
            domain, (row, k) = domain_of(row=algebra.product(shape), element=k_size)
            b, m, n = (unravel(row, shape)[axis] for axis in order)
            pair = self._widened(operands(b, m, n, k, k_major=batch == 1), anchor)
            self.members.steps[anchor] = self.members.fold(
                anchor, "add", self.writer.add(f.Apply("multiply", pair))
            )
            writes = tuple(self.members.write(lambda _: row).values())
            return RowsTemplate(
                self.writer.finish(domain), tuple(self.members.folds), writes, (), "matvec"
            )

        domain, (b, m, n, k) = domain_of(batch=batch, row=rows, column=columns, k=k_size)
        if strips and is_packed:
            (strip, lane), (step, byte) = algebra.divide(n, self.lanes), algebra.divide(k, depth)
            pair = (
                self.writer.load(left, (b, m, k), operand=True),
                self.writer.load(strips, (b, strip, step, lane, byte), operand=True),
            )
        else:
            pair = operands(b, m, n, k, k_major=method is not Method.REGISTERS)
        self.members.steps[anchor] = self.writer.add(f.Accumulator(0))
        offset = ravel([(b, m, n)[axis] for axis in order], shape)
        writes = tuple(self.members.write(lambda _: offset).values())
        return MatmulTemplate(
            self.writer.finish(domain),
            *pair,
            writes,
            dtype,
            method,
            anchor.primitive.name,
            is_packed,
        )


def _as_matrices(matmul: Value) -> tuple[Value, Value]:
    """Views of the operands as [batch, rows, K] and [batch, K, columns]."""
    left, right = matmul.inputs
    if not isinstance(matmul.primitive, p.Convolution):
        batch = (sizes.product(left.shape[:-2]),)
        return ops.reshape(left, batch + left.shape[-2:]), ops.reshape(
            right, batch + right.shape[-2:]
        )
    groups, k_size = matmul.primitive.groups, sizes.product(right.shape[:-1])
    filters = ops.reshape(right, (k_size, groups, right.shape[-1] // groups))
    return patches(left, matmul.primitive), ops.permute(filters, (1, 0, 2))
