"""Small models with a row of output for each row of input."""

from tests.support.running import model, normal


def dense(batch="n", seed=0):
    text = f"""(float[{batch},4] x, float[{batch},3] bias)
        => (float[{batch},3] y, int64[{batch}] best) {{
        product = MatMul(x, w)  sum = Add(product, bias)  y = Tanh(sum)
        best = ArgMax<axis = 1, keepdims = 0>(sum)
    }}"""
    return model(text, w=normal(4, 3, seed=seed))


def dense_feed(rows):
    return {"x": normal(rows, 4), "bias": normal(rows, 3)}


LOOKUP = model("(int64[n] ids) => (float[n,2] y) { y = Gather(table, ids) }", table=normal(5, 2))
NOISY = model("""(float[n,4] x) => (float[n,4] y, float[n,4] noise) {
    y = Tanh(x)  noise = RandomNormalLike(x)
}""")
