"""A small convolutional network learns scikit-learn's handwritten digits."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import pumice
import pumice.array as xp
from pumice import nn

EPOCHS, BATCH = 8, 64

digits = load_digits()
pictures = (digits.images[:, None] / 16).astype(np.float32)
x, held_x, y, held_y = train_test_split(pictures, digits.target, test_size=0.25, random_state=0)
batches = len(x) // BATCH

nn.seed(0)
model = nn.Sequential(
    *(nn.Conv(1, 16, 3, padding=1), nn.BatchNorm(16), nn.relu),
    *(nn.Conv(16, 32, 3, padding=1), nn.BatchNorm(32), nn.relu, nn.MaxPool(2)),
    *(nn.flatten, nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10)),
)
optimizer = nn.AdamW(model, nn.cosine_decay(0.01, EPOCHS * batches))
print(nn.summary(model, x[:BATCH]))


@pumice.jit
def step(x, y):
    loss, gradients = pumice.value_and_grad(lambda model: nn.cross_entropy(model(x), y))(model)
    optimizer.update(model, gradients)
    return loss


order = np.random.default_rng(0)
for epoch in range(1, EPOCHS + 1):
    model.train()
    for chosen in order.permutation(len(x))[: batches * BATCH].reshape(batches, BATCH):
        loss = step(x[chosen], y[chosen])
    right = int(xp.count_nonzero(xp.argmax(model.eval()(held_x), axis=1) == held_y))
    print(f"epoch {epoch}: loss {loss:.3f}, {right / len(held_y):.1%} of held-out digits right")
