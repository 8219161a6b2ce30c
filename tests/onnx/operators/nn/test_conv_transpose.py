"""ConvTranspose, with weights that are only known in the call."""

import numpy as np
import pytest

from tests.support.nodes import check
from tests.support.running import normal


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
@pytest.mark.parametrize("attributes", ["strides=[2,2]", "group=2, pads=[1,0,0,1]"])
def test_a_fed_weight_that_is_not_finite_stays_in_its_window(profile, attributes):
    x, finite = normal(2, 4, 5, 6), normal(4, 3, 3, 3)
    spoilt = finite.copy()
    spoilt[0, 0, 0, 0], spoilt[1, 1, 2, 2] = np.nan, np.inf
    calls = {"x": x, "w": finite}, {"x": x, "w": spoilt}
    body = f"y = ConvTranspose<{attributes}>(x, w)"
    check(body, profile, *calls, fixed=["x1", "w0", "w1", "w2", "w3"])
