"""What the programs in this folder use to check their gradients. None of it depends on adcc."""

import numpy as np


def check(label, got, want, tol=1e-9):
    np.testing.assert_allclose(got, want, rtol=tol, atol=tol * 1e-2, equal_nan=False, err_msg=label)


def complex_step(f, at):
    """The gradient of an analytic function, exact to rounding."""
    at = np.asarray(at)
    slope = np.zeros(at.shape)
    for k in np.ndindex(at.shape):
        z = at.astype(complex)
        z[k] += 1e-30j
        slope[k] = np.imag(f(z)) / 1e-30
    return slope


def five_point(f, at, h=1e-3):
    """Fourth-order differences, for functions that cannot take complex numbers."""
    slope = np.zeros(at.shape)
    for k in np.ndindex(at.shape):
        d = np.zeros(at.shape)
        d[k] = h
        slope[k] = (8 * (f(at + d) - f(at - d)) - f(at + 2 * d) + f(at - 2 * d)) / (12 * h)
    return slope
