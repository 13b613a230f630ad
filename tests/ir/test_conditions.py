"""A chain of comparisons becomes one condition, from which ranges are read."""

import numpy as np

from tests.support import close, define, dump, field, noise


def test_a_padded_convolution_needs_no_check_and_one_branch():
    start = noise(5, 6, 7)
    x, y = field(start), field(np.zeros((5, 6, 7)))
    kernel = define(
        """def kernel():
 for i, j, k in y:
  for a in range(3):
   if 0 <= i + a - 1 < 5 and 0 <= j + a - 1 < 6 and 0 <= k + a - 1 < 7:
    y[i, j, k] += x[i + a - 1, j + a - 1, k + a - 1]""",
        x=x,
        y=y,
    )
    kernel()
    padded = np.pad(start, 1)
    close(y, sum(padded[a : a + 5, a : a + 6, a : a + 7] for a in range(3)))
    assert dump("ir", kernel).count(" if ") == 1
    assert "check " not in dump("offload", kernel)
