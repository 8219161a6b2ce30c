import json
import os
import struct
import zlib

import numpy as np
import pytest
import safetensors.numpy

import pumice
import pumice.array as xp
from pumice import nn
from tests.support.arrays import sample


class Run:
    def __init__(self, seed, device="cpu"):
        nn.seed(seed)
        model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm(5), nn.Dropout(0.2)).to(device)
        optimizer = nn.AdamW(model, nn.warm_up(0.1, 5))
        rng = xp.random.default_rng(seed, device=device)
        self.state = {"model": model, "optimizer": optimizer, "data": rng}

        @pumice.jit
        def step():
            x = rng.random((6, 4), xp.float32)
            loss, found = pumice.value_and_grad(lambda m: xp.mean(xp.sin(m(x))))(model)
            optimizer.update(model, found)
            return loss

        self.losses = lambda count: [float(step()) for _ in range(count)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run ü.safetensors"


@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
def test_a_resumed_run_continues_exactly(path, device):
    first, second = Run(0, device), Run(1, device)
    first.losses(3), second.losses(4)  # so that the second is traced before it loads
    nn.save(path, first.state, metadata={"epoch": "7"})
    assert nn.load(path, second.state) == ({"epoch": "7"}, [], [])
    assert second.losses(4) == first.losses(4)


def test_version_1_opens(path):
    """Byte by byte, so that a change to the format or to a layer's names cannot pass."""
    tensors = {
        "model.weight": ("F32", np.float32([[1, 2]])),
        "optimizer.steps": ("I32", np.int32(3)),
        "optimizer.counts": ("I32", np.int32([3])),
        "optimizer.fixed_rate": ("F32", np.float32(0.5)),
        "optimizer.state.weight.mean": ("F32", np.float32([[3, 4]])),
        "optimizer.state.weight.square": ("F32", np.float32([[5, 6]])),
        "rng": ("U64", np.uint64([2**40 + 1, 2])),
    }
    sums = {name: zlib.crc32(x.tobytes()) for name, (_, x) in tensors.items()}
    header, data = {"__metadata__": {"pumice.format": "1", "pumice.crc32": json.dumps(sums)}}, b""
    for name, (dtype, x) in tensors.items():
        ends = [len(data), len(data := data + x.tobytes())]
        header[name] = {"dtype": dtype, "shape": x.shape, "data_offsets": ends}
    path.write_bytes(struct.pack("<Q", len(text := json.dumps(header).encode())) + text + data)

    model, rng, twin = nn.Linear(2, 1, bias=False), *map(xp.random.default_rng, (0, 2**40 + 1))
    nn.load(path, {"model": model, "optimizer": (optimizer := nn.Adam(model)), "rng": rng})
    assert (model.weight.tolist(), optimizer.steps, optimizer.rate) == ([[1, 2]], 3, 0.5)
    assert optimizer.state["weight"]["square"].tolist() == [[5, 6]]
    assert rng.random() == [twin.random() for _ in range(3)][2]


def test_every_damaged_byte_is_noticed_or_harmless(path):
    source = {"a": xp.asarray([1.5, 2.5]), "b": xp.arange(2)}
    nn.save(path, source)
    whole, messages = path.read_bytes(), []
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            target = {name: xp.zeros_like(x) for name, x in source.items()}
            try:
                nn.load(path, target)
                assert all(map(xp.array_equal, target.values(), source.values()))
            except pumice.CheckpointError as error:
                messages.append(str(error))
                assert not any(x.any() for x in target.values())
    assert all(any(f"tensor {name!r} is damaged" in x for x in messages) for name in source)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda: nn.Linear(3, 3), r"'weight' is float32 \[2, 3\] there, and float32 \[3, 3\] here"),
        (lambda: nn.Linear(3, 2).to(dtype="float64"), r"and float64 \[2, 3\] here"),
        (lambda: nn.Linear(3, 2, bias=False), "it has 'bias'"),
        (lambda: {"weight": xp.ones((2, 3), "f"), "bias": xp.ones(3, "f")}, "'bias' is float32"),
        (lambda: nn.Sequential(nn.Linear(3, 2)), "it lacks '0.weight', '0.bias'"),
    ],
)
def test_a_mismatch_changes_nothing(path, target, message):
    nn.save(path, nn.Linear(3, 2))
    target = target()
    before = {name: np.asarray(x) for name, x in nn.parameters(target).items()}
    with pytest.raises(pumice.CheckpointError, match=message):
        nn.load(path, target)
    assert all(np.array_equal(x, before[name]) for name, x in nn.parameters(target).items())


def test_a_file_from_elsewhere(path):
    weight = sample((2, 3)).astype(xp.bfloat16)
    safetensors.numpy.save_file({"weight": weight, "count": np.zeros(1)}, path, {"format": "pt"})
    loaded = nn.load(path, layer := nn.Linear(3, 2), strict=False)
    assert loaded == ({"format": "pt"}, ["bias"], ["count"])
    np.testing.assert_array_equal(layer.weight, weight.astype(np.float32))
    safetensors.numpy.save_file({"weight": weight}, path, {"pumice.format": "2"})
    with pytest.raises(pumice.CheckpointError, match="its format is '2'"):
        nn.load(path, layer)


def test_a_failed_write_keeps_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    nn.save(path, nn.Linear(3, 2))
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(pumice.Error, match="No space left"):
        nn.save(path, nn.Linear(3, 2))
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_mistakes(path):
    with pytest.raises(pumice.MissingFileError):
        nn.load(path, nn.Linear(1, 1))
    with pytest.raises(OSError, match="cannot write"):
        nn.save(path / "inside", nn.Linear(1, 1))
    with pytest.raises(TypeError, match="'epoch' is of type int"):
        nn.save(path, {"model": nn.Linear(1, 1), "epoch": 7})
    nn.save(path, [xp.zeros(1), xp.ones(1)])
    with pytest.raises(pumice.CheckpointError, match="'0' and '1' differ"):
        nn.load(path, [xp.zeros(1)] * 2)
    with pytest.raises(ValueError, match=r"both called 'a\.b'"):
        nn.save(path, {"a.b": xp.ones(1), "a": {"b": xp.ones(1)}})
