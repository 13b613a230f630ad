"""Automatic differentiation."""

from adcc.lang.ad.custom import grad_for, grad_replaced, no_grad
from adcc.lang.ad.forward import FwdMode
from adcc.lang.ad.functional import hessian, hvp, jacobian, jvp, vjp
from adcc.lang.ad.tape import Tape, clear_all_gradients

__all__ = [
    "FwdMode",
    "Tape",
    "clear_all_gradients",
    "grad_for",
    "grad_replaced",
    "hessian",
    "hvp",
    "jacobian",
    "jvp",
    "no_grad",
    "vjp",
]
