"""Range, where its span does not fit the dtype."""

import numpy as np
import pytest

from tests.support.nodes import run


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("kind", "unit"), [("float", np.float32(1e38)), ("double", 2.0**1022)])
def test_a_range_whose_span_overflows(profile, sign, kind, unit):
    feeds = {name: np.asarray(sign * n * unit) for name, n in {"a": -3, "b": 2.5, "c": 1}.items()}
    result = run("y = Range(a, b, c)", profile, feeds, outputs=f"{kind} y")
    np.testing.assert_allclose(result / unit, sign * np.arange(-3, 2.5), atol=1e-6)
