"""Scans, sorts, scatters, transforms and an LSTM, on data that stays on the device."""

import numpy as np
import torch

import pumice
from benchmarks import sessions
from benchmarks.cells import checked, milliseconds, row
from benchmarks.timing import cuda_seconds, finished, median_seconds

COUNT = 2**24
TOLERANCE = 1e-4
_PEER = "cuda" if torch.cuda.is_available() else "cpu"


def _cells(device, node, feeds, peer, weights):
    """Each of `feeds` is float32 but for one called `i`."""
    inputs = ", ".join(
        f"{'int64' if n == 'i' else 'float'}{list(x.shape)} {n}" for n, x in feeds.items()
    )
    model = sessions.parsed(f"({inputs}) => (float[] y) {{ {node} }}", **weights)
    session = pumice.InferenceSession(model, device=device)
    ours = {name: sessions.resident(device, x) for name, x in feeds.items()}
    theirs = [torch.from_numpy(x).to(_PEER) for x in feeds.values()]
    error = checked(session.run(None, ours)[0], peer(*theirs).cpu(), TOLERANCE)
    times = (
        median_seconds(lambda: finished(session.run_on_device(None, ours))),
        cuda_seconds(lambda: peer(*theirs), repeats=1) if _PEER == "cuda" else np.nan,
    )
    return *map(milliseconds, times), f"{error:.0e}"


def _row(device, name, node, feeds, peer, **weights):
    return row(name, _cells, device, node, feeds, peer, weights)


def _lstm(device, normal):
    layer = torch.nn.LSTM(256, 256).to(_PEER)
    stored = (x.cpu().numpy() for x in layer.state_dict().values())
    w, r, *b = (np.concatenate([np.split(x, 4)[i] for i in (0, 3, 1, 2)])[None] for x in stored)
    name, node = "LSTM, 256 wide, 200 steps, batch 1", "y = LSTM<hidden_size = 256>(x, w, r, b)"
    feeds, weights = {"x": normal(200, 1, 256)}, {"w": w, "r": r, "b": np.concatenate(b, 1)}
    return _row(device, name, node, feeds, lambda x: layer(x)[0][:, None], **weights)


@torch.no_grad()
def run(options):
    torch.backends.cudnn.allow_tf32 = False
    device, rng = options.device, np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    def fft(x):
        return torch.view_as_real(torch.fft.fft(torch.view_as_complex(x)))

    yield
    yield "work", "Pumice", "PyTorch", "difference"
    x = {"x": normal(COUNT)}
    yield _row(device, "CumSum of 2²⁴", "y = CumSum(x, a)", x, lambda x: x.cumsum(0), a=0)
    for name, feeds, k in (("2²⁴", x, COUNT), ("50,000", {"x": normal(50_000)}, 50)):
        yield _row(
            device,
            f"TopK, {'all' if k == COUNT else k} of {name}",
            "y, i = TopK(x, k)",
            feeds,
            lambda x, k=k: x.topk(k)[0],
            k=[k],
        )
    yield _row(
        device,
        "ScatterElements, adding 2²⁴ into 1,000",
        'y = ScatterElements<reduction = "add">(t, i, x)',
        {"t": normal(1000), "i": rng.integers(0, 1000, COUNT), **x},
        lambda t, i, x: t.scatter_add(0, i, x),
    )
    for batch, length in ((4096, 1024), (3000, 400), (1, 1_000_003)):
        feeds = {"x": normal(batch, length, 2)}
        yield _row(device, f"DFT, {batch:,} of length {length:,}", "y = DFT(x)", feeds, fft)
    yield _lstm(device, normal)
