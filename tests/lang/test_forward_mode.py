import pytest

import adcc as ti
from tests.support import close, field


@ti.kernel
def squares(x: ti.types.ndarray(), loss: ti.template()):
    for i in x:
        loss[None] += x[i] ** 2


def test_a_host_update_passes_on_the_tangent_of_a_field_without_a_gradient():
    x, loss = ti.field(float, 1, needs_dual=True), ti.field(float, (), needs_dual=True)
    x[0] = 2
    with ti.ad.FwdMode(loss, x):
        squares(x, loss)
        loss[None] *= 3
    assert loss.dual[None] == 12


def test_an_array_keeps_no_tangent_from_the_pass_before():
    x, y, loss = field([1.0]), ti.ndarray(float, 1, needs_grad=True), field(0.0)

    @ti.kernel
    def add_to(y: ti.types.ndarray()):
        y[0] += x[0]

    for _ in range(2):
        y.fill(0)
        with ti.ad.FwdMode(loss, x):
            add_to(y)
            squares(y, loss)
        assert loss.dual[None] == 2


def test_a_component_has_its_fields_derivatives():
    x = ti.Vector.field(2, float, 1, needs_grad=True, needs_dual=True)
    x.grad[0], x.dual[0] = [1, 2], [3, 4]
    second = x.get_scalar_field(1)
    close([second.grad[0], second.dual[0]], [2, 4])


def test_a_struct_field_is_no_parameter():
    with pytest.raises(ti.AdccError, match="pass its members"):
        ti.ad.jvp(lambda: None, field(0.0), ti.Struct.field({"a": float}, shape=1, needs_grad=True), [1])
