"""Models of one node, for operators whose types ONNX cannot infer."""

import numpy as np
from onnx import helper

from tests.support.running import assert_close, reference, session, traces


class Single:
    """A node whose inputs are given by position. `results` has a dtype for each output, or None.

    Without `results`, there are `outputs` of the first input's dtype. All sizes are symbolic,
    unless `fixed`.
    """

    def __init__(self, name, inputs, outputs=1, results=None, fixed=False, opset=21, **attributes):
        self.inputs = inputs
        domain, _, name = name.rpartition(".")
        results = results or [inputs[0].dtype] * outputs
        names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
        produced = ["" if dtype is None else f"y{i}" for i, dtype in enumerate(results)]

        def declare(name, dtype, shape=None):
            kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            return helper.make_tensor_value_info(name, kind, shape)

        graph = helper.make_graph(
            [helper.make_node(name, names, produced, "single", domain=domain, **attributes)],
            "graph",
            [
                declare(n, x.dtype, x.shape if fixed else [None] * x.ndim)
                for n, x in self.feeds(inputs).items()
            ],
            [declare(n, dtype) for n, dtype in zip(produced, results, strict=True) if n],
        )
        opsets = [helper.make_opsetid(*pair) for pair in {domain: 1, "": opset}.items()]
        proto = helper.make_model(graph, ir_version=10, opset_imports=opsets)
        self.source = proto.SerializeToString()

    @staticmethod
    def feeds(inputs):
        return {f"x{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}

    def run(self, profile):
        return session(self.source, profile).run(None, self.feeds(self.inputs))

    def expected(self):
        return reference(self.source, self.feeds(self.inputs))

    def check(self, profile, *later, tolerance=None):
        """It agrees with onnxruntime, and the `later` inputs do so without another trace."""
        ours = session(self.source, profile)
        for number, feeds in enumerate(map(self.feeds, (self.inputs, *later))):
            with traces() as traced:
                results = ours.run(None, feeds)
            assert traced.called == (number == 0)
            for result, expected in zip(results, reference(self.source, feeds), strict=True):
                assert result.dtype == expected.dtype
                assert_close(result, expected, tolerance)
