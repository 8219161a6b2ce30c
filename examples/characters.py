"""A transformer learns a text character by character, and then writes on."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from matplotlib.figure import Figure
from rich.progress import track

import pumice
import pumice.array as xp
from pumice import nn

WIDTH, CONTEXT, BATCH = 64, 48, 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file; Python's own manual if none")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--plot", type=Path, default="loss.png")
options = parser.parse_args()

try:
    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
except (OSError, UnicodeError) as error:
    parser.error(f"cannot read {options.text}: {error}")
if len(text) <= CONTEXT or options.steps < 1:
    parser.error(f"it takes a text of over {CONTEXT} characters, and at least one step")
alphabet, codes = np.unique(list(map(ord, text)), return_inverse=True)

nn.seed(0)
model = nn.Sequential(
    nn.Embedding(len(alphabet), WIDTH),
    *(nn.TransformerBlock(WIDTH, 4, causal=True, rotary=True) for _ in range(2)),
    nn.LayerNorm(WIDTH),
    nn.Linear(WIDTH, len(alphabet)),
)
rate = nn.warm_up(nn.cosine_decay(0.01, options.steps), options.steps // 20)
optimizer = nn.AdamW(model, rate, max_norm=1.0)
tokens, rng = xp.asarray(codes, xp.int32), xp.random.default_rng(0)


@pumice.jit
def step():
    """It draws its own batch, so only the loss leaves the device."""
    starts = xp.astype(rng.random((BATCH, 1), xp.float32) * (len(text) - CONTEXT - 1), xp.int32)
    rows = tokens[starts + xp.arange(CONTEXT + 1, dtype=xp.int32)]

    def loss(model):
        return nn.cross_entropy(model(rows[:, :-1]), rows[:, 1:])

    value, gradients = pumice.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


@pumice.jit
def following(row):
    """The greatest logit after this noise is a draw from the softmax, at a temperature of 0.7."""
    noise = -xp.log(rng.standard_exponential(len(alphabet), xp.float32))
    return xp.argmax(model(row[None])[0, -1] / 0.7 + noise)


losses = [float(step()) for _ in track(range(options.steps), "learning")]
print(f"loss: {losses[0]:.2f} at first, {losses[-1]:.2f} at the end")

axes = Figure().add_subplot(xlabel="step", ylabel="cross-entropy, in nats")
axes.plot(losses)
axes.figure.savefig(options.plot)

written = codes[:CONTEXT].tolist()
for _ in range(300):
    written.append(int(following(np.array(written[-CONTEXT:], np.int32))))
print("".join(c if c.isprintable() or c == "\n" else " " for c in map(chr, alphabet[written])))
