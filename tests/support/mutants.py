"""Damages ONNX models at random, in their bytes or in their structure."""

import math
import random

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

import pumice
from pumice.onnx import registry
from pumice.onnx.loading.functions import all_nodes

_INTEGERS = (0, 1, 2, 3, 5, -1, -2, -3, 33, 2**31 - 1, 2**32, 2**40, 2**63 - 1, -(2**63))
_FLOATS = (0.0, -0.0, 0.5, -1.0, 3.0, 1e-30, 1e9, 3e38, math.inf, -math.inf, math.nan)
_TEXTS = ("", "x", "VALID", "SAME_UPPER", "linear", "reverse", "ij,jk", "a\0b", "é\n")
_LOCATIONS = ("weights", "weights", "", ".", "absent", "a\0b", "w" * 5000)
_MOST_FED = 4096
_LONG = 100_000


def _graphs(model):
    nodes = all_nodes(model.graph.node)
    return [model.graph, *(a.g for node in nodes for a in node.attribute if a.HasField("g"))]


def _nodes(model):
    return [node for owner in (model.graph, *model.functions) for node in all_nodes(owner.node)]


def _tensors(model):
    graphs = _graphs(model)
    sparse = [x for graph in graphs for x in graph.sparse_initializer]
    return [
        *(x for graph in graphs for x in graph.initializer),
        *(part for x in sparse for part in (x.values, x.indices)),
        *(a.t for node in _nodes(model) for a in node.attribute if a.HasField("t")),
    ]


def _ports(model):
    return [x for graph in _graphs(model) for x in (*graph.input, *graph.output)]


def _names(model):
    used = (name for node in _nodes(model) for name in (*node.input, *node.output))
    return ["", "ghost", *used]


def _some(rng, items):
    """One of `items` in a list, which is empty if they are."""
    return rng.sample(list(items), min(1, len(items)))


def _edit(rng, items, options):
    """Replace, drop, add or swap the elements of a repeated field."""
    edited, at = list(items), rng.randrange(len(items) + 1)
    match rng.randrange(6):
        case 0:
            del edited[at - 1 : at]
        case 1:
            edited.insert(at, rng.choice(options))
        case 2:
            rng.shuffle(edited)
        case _:
            edited[max(at - 1, 0) : at] = [rng.choice(options)]
    del items[:]
    items.extend(edited)


def _value(rng, kind):
    options = {
        AttributeProto.INT: _INTEGERS,
        AttributeProto.FLOAT: _FLOATS,
        AttributeProto.STRING: _TEXTS,
        AttributeProto.INTS: [rng.choices(_INTEGERS, k=rng.randint(1, 4))],
        AttributeProto.FLOATS: [rng.choices(_FLOATS, k=rng.randint(1, 4))],
        AttributeProto.STRINGS: [rng.choices(_TEXTS, k=rng.randint(1, 4))],
        AttributeProto.TENSOR: [numpy_helper.from_array(np.int64(rng.choices(_INTEGERS, k=2)))],
        AttributeProto.GRAPH: [onnx.GraphProto()],
    }
    return rng.choice(options.get(kind) or rng.choice(list(options.values())))


def _attribute(rng, model):
    for attribute in _some(rng, [a for node in _nodes(model) for a in node.attribute]):
        if attribute.ints and rng.random() < 0.8:
            _edit(rng, attribute.ints, _INTEGERS)
        elif attribute.ints and rng.random() < 0.3:
            attribute.ints.extend([rng.choice(_INTEGERS)] * _LONG)
        elif rng.random() < 0.1:
            attribute.type = rng.choice(AttributeProto.AttributeType.values())
        else:
            kind = attribute.type if rng.random() < 0.7 else None
            attribute.CopyFrom(helper.make_attribute(attribute.name, _value(rng, kind)))


def _new_attribute(rng, model):
    for node in _some(rng, _nodes(model)):
        known = onnx.defs.has(node.op_type) and onnx.defs.get_schema(node.op_type).attributes
        kinds = {name: x.type.value for name, x in (known or {}).items()} or {"outputs": None}
        name = rng.choice(sorted(kinds))
        node.attribute.append(helper.make_attribute(name, _value(rng, kinds[name])))


def _wiring(rng, model):
    for node in _some(rng, _nodes(model)):
        _edit(rng, rng.choice([node.input, node.input, node.output]), _names(model))


def _operator(rng, model):
    for node in _some(rng, _nodes(model)):
        node.domain, _, node.op_type = rng.choice(sorted(registry.HANDLERS)).rpartition(".")
        if rng.random() < 0.7:
            del node.attribute[:]


def _omission(rng, model):
    graph = rng.choice(_graphs(model))
    lists = [graph.node, graph.input, graph.output, graph.initializer, model.functions]
    lists += [model.opset_import, *(node.attribute for node in _some(rng, _nodes(model)))]
    if items := rng.choice(lists):
        del items[rng.randrange(len(items))]


def _opset(rng, model):
    for entry in _some(rng, [x for y in (model, *model.functions) for x in y.opset_import]):
        entry.version = rng.choice(_INTEGERS) if rng.random() < 0.3 else rng.randrange(30)


def _port(rng, model):
    for port in _some(rng, _ports(model)):
        tensor = port.type.tensor_type
        match rng.randrange(6):
            case 0:
                port.name = rng.choice(_names(model))
            case 1:
                port.ClearField("type")
            case 2:
                port.type.CopyFrom(helper.make_sequence_type_proto(port.type))
            case 3:
                tensor.elem_type = rng.randrange(30)
            case _:
                sizes = [onnx.TensorShapeProto.Dimension(dim_value=n) for n in _INTEGERS[:6]]
                _edit(rng, tensor.shape.dim, sizes)


def _dtypes(rng, model):
    old, new = rng.choice([TensorProto.FLOAT, TensorProto.INT64]), rng.randrange(1, 27)
    for port in _ports(model):
        if port.type.tensor_type.elem_type == old:
            port.type.tensor_type.elem_type = new


def _header(rng, model):
    for tensor in _some(rng, _tensors(model)):
        match rng.randrange(4):
            case 0:
                tensor.data_type = rng.randrange(30)
            case 1:
                tensor.segment.end = 1
            case _:
                _edit(rng, tensor.dims, _INTEGERS)
    for sparse in _some(rng, model.graph.sparse_initializer):
        _edit(rng, sparse.dims, _INTEGERS)


def _external_data(rng, model):
    for tensor in _some(rng, _tensors(model)):
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=rng.choice(_LOCATIONS))
        for key in rng.sample(["offset", "length", "checksum"], rng.randrange(3)):
            tensor.external_data.add(key=key, value=str(rng.choice(_INTEGERS + _TEXTS)))


_MUTATIONS = (
    *[_attribute, _new_attribute, _wiring, _port] * 3,
    *(_operator, _omission, _opset, _dtypes, _header, _external_data),
)


def _altered(rng, array):
    """Other elements or another shape. Numbers such as these decide sizes, axes and counts."""
    if array.size and rng.random() < 0.7:
        altered, options = array.copy(), _FLOATS if array.dtype.kind == "f" else _INTEGERS
        with np.errstate(all="ignore"):
            altered.flat[rng.randrange(array.size)] = np.array(rng.choice(options)).astype(
                array.dtype
            )
        return altered
    return np.resize(array, rng.choices([0, 1, 1, 2, 3], k=rng.randrange(5)))


def _with_constants(rng, model, feeds):
    for port in list(model.graph.input):
        if isinstance(array := feeds.get(port.name), np.ndarray) and rng.random() < 0.6:
            array = _altered(rng, array) if rng.random() < 0.5 else array
            model.graph.initializer.append(numpy_helper.from_array(array, port.name))
            model.graph.input.remove(port)


def _damaged(rng, source):
    data = bytearray(source)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(data))
        width, byte = (
            rng.choice([0, 1, 1, 1, 1, 2]),
            rng.choice([data[at] ^ 1, data[at] ^ 128, 255]),
        )
        data[at : at + width] = [byte if rng.random() < 0.7 else rng.randrange(256)]
    return bytes(data)


def mutant(source, feeds, seed):
    """It may want a file called "weights" beside it."""
    rng, model = random.Random(seed), onnx.load_from_string(source)
    if has_constants := rng.random() < 0.5:
        _with_constants(rng, model, feeds)
    if rng.random() < 0.2:
        return _damaged(rng, model.SerializeToString())
    for mutation in rng.choices(_MUTATIONS, k=rng.choice([1, 1, 2, 3]) - has_constants):
        mutation(rng, model)
    return model.SerializeToString()


def _feed(port, original):
    """What the model now asks for, from the elements that it had."""
    if not port.is_tensor or not isinstance(original, np.ndarray | None):
        return original
    original = np.ones(2) if original is None else original
    shape = original.shape if port.shape is None else port.shape
    shape = [n if isinstance(n, int) else 2 for n in shape]
    if math.prod(max(n, 1) for n in shape) > max(_MOST_FED, original.size):
        return original
    with np.errstate(all="ignore"):
        return np.resize(original.astype(np.float64), shape).astype(port.dtype)


def outcome(opener, feeds):
    """How far the session that `opener` makes gets: "refused", "loaded" or "ran"."""
    reached = "refused"
    try:
        session = opener()
        reached = "loaded"
        session.get_inputs(), session.get_outputs(), session.get_modelmeta()
        session.run(None, {x.name: _feed(x, feeds.get(x.name)) for x in session._model.inputs})
    except pumice.Error:
        return reached
    return "ran"
