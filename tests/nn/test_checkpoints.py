import json
import os
import stat
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import pumice
import pumice.array as xp
from pumice import nn
from tests.nn.data import write_format_1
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


@pytest.mark.parametrize("dtype", write_format_1.RUNS)
def test_a_file_from_before_master_weights_resumes(dtype):
    path = Path(write_format_1.__file__).with_name(f"format_1_{dtype}.safetensors")
    (state, step), (used, used_step) = (write_format_1.build(dtype, seed) for seed in (1, 0))
    for _ in range(3):  # which leaves masters that round to the very parameters in the file
        used_step()
    nn.load(path, used)
    loaded = nn.load(path, state)
    assert loaded.missing == loaded.unused == [] and state["optimizer"].steps == 3
    stored = safetensors.numpy.load_file(path)
    for name, x in nn.parameters(state["model"]).items():
        assert np.array_equal(x, stored[f"model.{name}"])
        for key, part in state["optimizer"].state[name].items():
            assert np.array_equal(part, stored[f"optimizer.state.{name}.{key}"])
    found, expected = [step() for _ in range(3)], json.loads(loaded.metadata["losses"])
    assert found == [used_step() for _ in range(3)]
    # The old code rounded after each update, so only the first two losses owe nothing to masters.
    np.testing.assert_allclose(found[:2], expected[:2], rtol=1e-5)
    np.testing.assert_allclose(found, expected, rtol=1e-5 if dtype == "float32" else 2e-2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_master_weights_are_stored(path, dtype):
    (state, step), (other, other_step) = (write_format_1.build(dtype, seed) for seed in (0, 1))
    step(), step(), other_step()
    nn.save(path, state)
    nn.load(path, other)
    assert [step() for _ in range(5)] == [other_step() for _ in range(5)]


@pytest.mark.parametrize("beside", [{}, {"rng": xp.random.default_rng(0), "epoch": xp.zeros(())}])
def test_a_file_that_matches_no_weight_is_refused(path, beside):
    nn.save(path, {"net": nn.Linear(3, 2), **beside})
    with pytest.raises(pumice.CheckpointError, match=r"lacks 'model.weight'.* has 'net.bias'"):
        nn.load(path, {"model": nn.Linear(3, 2), **beside}, strict=False)


def test_an_optimiser_that_matches_does_not_hide_a_model_that_does_not(path):
    optimizer = nn.Adam(model := nn.Linear(3, 2))
    nn.save(path, {"net": model, "optimizer": optimizer})
    with pytest.raises(pumice.CheckpointError, match="no weight would be loaded"):
        nn.load(path, {"model": model, "optimizer": optimizer}, strict=False)
    assert nn.load(path, {"optimizer": optimizer}, strict=False).missing == []


@pytest.mark.parametrize(
    "writing",
    [
        "from pumice import nn; nn.save(sys.argv[1], nn.Linear(3, 2))",
        "from pumice.cli.output_files import replacing\nwith replacing(sys.argv[1]): pass",
    ],
)
def test_a_draft_is_removed_once_its_writer_is_dead(path, writing):
    stalling = "import os, sys; os.fsync = lambda _: input('writing\\n')\n"
    command = [sys.executable, "-c", stalling + writing, path.with_name("other")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        try:
            assert writer.stdout.readline().strip() == b"writing"
            nn.save(path, nn.Linear(3, 2))
            assert len(list(path.parent.iterdir())) == 2
        finally:
            writer.kill()
    nn.save(path, nn.Linear(3, 2))
    assert list(path.parent.iterdir()) == [path]


def test_drafts_from_other_machines_go_by_age(path):
    names = [f".pumice-00000000-{digit * 16}.draft" for digit in "01"]
    fresh, old, foreign = (path.with_name(name) for name in (*names, ".notes.draft"))
    for file in (fresh, old, foreign):
        file.touch()
    os.utime(old, (0, 0)), os.utime(foreign, (0, 0))
    path.touch(0o600)
    before = stat.S_IMODE(path.stat().st_mode)
    nn.save(path, nn.Linear(3, 2))
    assert set(path.parent.iterdir()) == {path, fresh, foreign}
    assert stat.S_IMODE(path.stat().st_mode) == before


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
