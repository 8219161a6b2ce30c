"""Small models that ask for too much, each with the words of its refusal."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FEEDS = {"x": np.float32([1, -2])}
_IMPORTS = 'opset_import: ["" : 21, "local" : 1]'


def _parsed(body, functions=""):
    graph = f"g (float[2] x) => (float[] y) {{ {body} }}"
    return onnx.parser.parse_model(f"<ir_version: 10, {_IMPORTS}> {graph} {functions}")


def plain(body, **weights):
    proto = _parsed(body)
    proto.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return proto.SerializeToString()


def _more_nodes(thousands):
    """One, and `thousands` that are alike. Protobuf joins what is written one after the other."""
    graph = onnx.GraphProto(node=[helper.make_node("Neg", ["x"], ["y"])] * 1000)
    return plain("y = Neg(x)") + onnx.ModelProto(graph=graph).SerializeToString() * thousands


def nested_graphs(depth, operator="If"):
    proto = onnx.load_from_string(plain("", yes=True, once=1))
    graph, output = proto.graph, "y"
    for level in range(depth):
        inputs = ["yes"] if operator == "If" else ["once", "yes", "x"]
        node = graph.node.add(op_type=operator, input=inputs, output=[output])
        name = "then_branch" if operator == "If" else "body"
        graph, output = node.attribute.add(name=name, type="GRAPH").g, f"y{level}"
        if operator == "If":
            node.attribute.add(name="else_branch", type="GRAPH").g.output.add(name="x")
        else:
            for name in ("turn", "go", "state"):
                graph.input.add(name=f"{name}{level}")
            graph.output.add(name=f"go{level}")
        graph.output.add(name=output)
    graph.node.add(op_type="Neg", input=["x"], output=[output])
    return proto.SerializeToString()


def calls(depth, body, last="b = Neg(a)", first=""):
    """Functions of which each has `body`, where F stands for the next."""
    functions = ""
    for level in range(depth):
        nodes = last if level == depth - 1 else body.replace("local.F", f"local.F{level + 1}")
        functions += f'<domain: "local", {_IMPORTS}> F{level} <g> (a) => (b) {{ {nodes} }}'
    return _parsed(f"y = local.F0{first}(x)", functions).SerializeToString()


def _with_initializer(**fields):
    proto = _parsed("y = Add(x, w)")
    proto.graph.initializer.add(name="w", **fields)
    return proto.SerializeToString()


def with_sparse(*dims):
    proto = _parsed("y = Add(x, w)")
    parts = numpy_helper.from_array(np.float32([1]), "w"), numpy_helper.from_array(np.int64([0]))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, dims))
    return proto.SerializeToString()


_TWICE = "t = local.F(a)  b = local.F(t)"
IN_BRANCH = """yes = Constant<value = bool {1}>()
    b = If(yes) <
        then_branch = t () => (float[2] r) { r = local.F(a) },
        else_branch = e () => (float[2] r) { r = Abs(a) }
    >"""
_USE = "If<then_branch: graph = @g, else_branch: graph = @g>"
_PASSED_TWICE = f"b = local.F<g = t () => (float[2] r) {{ r = {_USE}(a) }}>(a)"
_NUMBERS = f"c = Constant<value_floats = [{','.join(['1.0'] * 10_000)}]>()  b = Neg(a)"
_DOUBLINGS = " ".join(f"c{i + 1} = Concat<axis=0>(c{i}, c{i})" for i in range(40))
_ENDLESS = """s = SequenceConstruct(x)
    t = Loop<body = b (int64 i, bool go, seq(float[2]) u) => (bool go, seq(float[2]) u) {}>(n, , s)
    y = SequenceAt(t, zero)"""
_FILLED = "c = ConstantOfShape(n)"
_HUGE, _CONSTANT = 2**33, "a computed constant may have 4,294,967,296 elements"
_PARTS = "may be split into 100,000 parts"

CASES = {
    "nodes": (lambda: _more_nodes(1000), "more than 1,000,000 nodes"),
    "graphs": (lambda: nested_graphs(31), "subgraphs nest more than 30 deep"),
    "unparsed graphs": (lambda: nested_graphs(200), "subgraphs nest more than 30 deep"),
    "graphs by calls": (lambda: calls(32, IN_BRANCH), "subgraphs nest more than 30 deep"),
    "functions": (lambda: calls(101, "b = local.F(a)"), "functions nest more than 100 deep"),
    "doubled nodes": (lambda: calls(60, _TWICE), "more than 1,000,000 nodes"),
    "doubled graphs": (
        lambda: calls(25, _PASSED_TWICE, f"b = {_USE}(a)", "<g = t () => (float[2] x) {}>"),
        "more than 1,000,000 nodes",
    ),
    "doubled bytes": (lambda: calls(17, _TWICE, _NUMBERS), "functions expand to more than 2 GiB"),
    "rank": (lambda: plain("y = Expand(x, n)", n=[1] * 33), "may have 32 axes, not 33"),
    "stored rank": (lambda: _with_initializer(data_type=1, dims=[2**62] * 10**5), "32 axes"),
    "axes": (lambda: plain(f"{_FILLED} y = Identity(c)", n=[2**62] * 10**5), "at most 64 numbers"),
    "filled": (lambda: plain(f"{_FILLED} y = ReduceSum(c)", n=[_HUGE]), _CONSTANT),
    "range": (lambda: plain("y = Range(a, b, a)", a=1.0, b=float(_HUGE)), _CONSTANT),
    "expanded": (lambda: plain("y = Expand(c, n)", c=np.float32(1), n=[_HUGE]), _CONSTANT),
    "tiled": (lambda: plain("y = Tile(c, n)", c=np.float32([1, 2]), n=[_HUGE]), _CONSTANT),
    "padded": (lambda: plain("y = Pad(c, n)", c=np.float32([1]), n=[0, _HUGE]), _CONSTANT),
    "joined": (lambda: plain(f"{_DOUBLINGS} y = Abs(c40)", c0=np.float32([1, 2])), _CONSTANT),
    "window": (lambda: plain("y = HannWindow(n)", n=_HUGE), _CONSTANT),
    "mel bands": (
        lambda: plain("y = MelWeightMatrix(n, k, k, f, f)", n=2**29, k=16, f=np.float32(1)),
        "cannot make 536870912 bands",
    ),
    "transform": (
        lambda: plain("r = Reshape(x, s)  y = DFT<onesided=1>(r, n)", s=[1, 2, 1], n=2**29),
        "transform may be padded to",
    ),
    "sparse": (lambda: with_sparse(2**16, 2**16), "a sparse tensor may have"),
    "dims beyond data": (
        lambda: _with_initializer(data_type=TensorProto.FLOAT, dims=[2**31], raw_data=bytes(4)),
        r"is not a float32\[2147483648\]",
    ),
    "packed dims beyond data": (
        lambda: _with_initializer(data_type=TensorProto.INT4, dims=[2**31], raw_data=bytes(4)),
        r"is not a int4\[2147483648\]",
    ),
    "sequence": (
        lambda: plain(f"{_FILLED} s = SplitToSequence(c, k)  y = SequenceAt(s, k)", n=[2**30], k=2),
        _PARTS,
    ),
    "rows": (
        lambda: plain(
            f"{_FILLED} s = SplitToSequence(c)  t = SequenceErase(s)  y = SequenceAt(t, k)",
            n=[2**30],
            k=2,
        ),
        _PARTS,
    ),
    "split": (lambda: plain(f"y = Split<num_outputs={2**30}>(x)"), _PARTS),
    "turns": (lambda: plain(_ENDLESS, n=2**40, zero=0), "may take 10,000 turns"),
}
