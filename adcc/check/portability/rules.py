"""What is said of each way in which Taichi differs, and the rewrite that it needs."""

from collections.abc import Iterable
from typing import NamedTuple

from adcc.check.report import Finding, finding
from adcc.ir.diagnostics import Span

_UNROLL = "unroll the loop with `ti.static`, or give it a kernel in which it is the only statement of the outer loop"
_NO_GRAD = "if it needs no gradient, launch it from a function under `@ti.ad.no_grad`"

# fmt: off
RULES: dict[str, tuple[str, str]] = {
    # It does not compile.
    "early-return": ("Taichi refuses a `return` inside a run-time branch or loop",
        "assign the result to a variable, and return that once, at the end"),
    "outermost-break": ("Taichi refuses a `break` in a parallel loop",
        "guard the rest of the body with an `if`"),
    "unrolled-jump": ("Taichi refuses `{name}` in a `ti.static` loop under a run-time condition",
        "guard the rest of the body with an `if`, or test with `if ti.static(...)`"),
    "range-form": ("Taichi loops only over a `range` with no step, written in the `for` itself",
        "loop over `range(count)`, and compute the index from the count"),
    "static-iterator": ("Taichi refuses `reversed` inside `ti.static`",
        "write a `range` with a step of -1"),
    "sequence-loop": ("Taichi does not loop over a list, a tuple or a vector at run time",
        "loop over `ti.static(range(...))`, and index it"),
    "nested-field-loop": ("Taichi loops over a field only at the top level of a kernel",
        "loop over `range` or `ti.ndrange` of its shape"),
    "reused-index": ("Taichi refuses a loop variable, `{name}`, that an enclosing loop already has",
        "give the inner one another name"),
    "sequence-index": ("Taichi refuses a run-time index into a list, a tuple or a NumPy array",
        "keep the items in a field or a `ti.Vector`, or index with the variable of a `ti.static` loop"),
    "field-alias": ("Taichi refuses to assign a field to a variable",
        "write `name = ti.static(field)`"),
    "wide-literal": ("Taichi refuses an integer that does not fit `default_ip`",
        "give it a type, as in `ti.i64(...)`"),
    "boolean-sum": ("Taichi adds and subtracts comparisons in one bit, so two true ones make 0",
        "convert each with `int(...)` first"),
    "generator": ("Taichi refuses a generator expression",
        "put it in square brackets"),
    "python-operator": ("Taichi allows `{name}` only inside `ti.static`",
        "wrap the test in `ti.static(...)`, or compare with `==`"),
    "assigned-argument": ("Taichi refuses to change the kernel's argument `{name}`",
        "copy it to a new variable"),
    "assigned-index": ("Taichi refuses to change the loop variable `{name}`",
        "copy it to a new variable"),
    "default-argument": ("Taichi refuses a default for a kernel's parameter",
        "pass the value at each launch"),
    "unannotated-return": ("Taichi refuses to return a value from a kernel that has no return type",
        "annotate the kernel, as in `-> float`"),
    "tuple-argument": ("Taichi's kernels take no tuples",
        "give each item a parameter of its own"),
    "lambda": ("Taichi refuses a `lambda` in a kernel",
        "make it a `ti.func`"),
    "captured-ndarray": ("Taichi's kernels reach an ndarray only as an argument",
        "pass it to a parameter annotated `ti.types.ndarray()`"),
    "field-as-array": ("Taichi refuses a field for a parameter that is annotated as an array",
        "annotate it with `ti.template()`"),
    "strided-array": ("Taichi refuses `{name}`, which is not contiguous",
        "pass `np.ascontiguousarray(...)` or `tensor.contiguous()`"),
    "adcc-name": ("Taichi has no `{name}`", "{remedy}"),
    "dropped-result": ("in Taichi `{name}` returns None, as all functions under `no_grad` or `grad_replaced` do",
        "leave the result in a field or an attribute"),
    "changed-capture": ("`{name}` has changed since `{kernel}` was first launched, but Taichi keeps its first value",
        "pass it as an argument, or keep it in a field"),
    "changed-argument": ("Python changes `{name}` after this launch, and Taichi goes back with the new value",
        "pass a copy, or a new vector for each launch"),
    "unchecked-index": ("Taichi does not check this index, and uses whatever memory lies there",
        "guard or clamp it"),
    "lost-silently": ("Taichi loses the gradient here too, and says nothing",
        "compute the value in a kernel, between fields with `needs_grad=True`"),
    "tied-factors": ("Taichi's derivative of these factors is not finite, or arbitrary, where their values tie",
        "use `polar_decompose`, or give the step a backward function with `grad_replaced`"),
    # It is not differentiated.
    "while": ("Taichi cannot differentiate a kernel with a `while` loop",
        f"write a `for` loop over the most trips, with the body under an `if`; {_NO_GRAD}"),
    "jump": ("Taichi cannot differentiate a kernel with `{name}`",
        "put the rest of the body under an `if`, with a flag if later trips must be skipped too"),
    "mixed": ("Taichi cannot differentiate a kernel that has both loops and other statements at its top level",
        "move this into the loop or into a kernel of its own, or make it `ti.static(...)` if it is a constant"),
    "struct-argument": ("Taichi cannot differentiate a kernel that has a loop and takes a struct",
        "pass the members one by one"),
    "solver": ("Taichi has no gradient through `ti.linalg`",
        "put the solve under `ti.ad.grad_replaced`, and solve the transposed system in its backward function"),
    "real-func": ("Taichi cannot differentiate a call of a `ti.real_func`",
        "make it a `ti.func`"),
    "operation": ("Taichi cannot differentiate a kernel that uses {name}", "{remedy}"),
    "old-value": ("Taichi cannot differentiate the value that an atomic on `{name}` returns",
        "read the element and then add to it, or keep the running sums in a field with an axis for them"),
    "inner-bound": ("Taichi fails on the gradient of an inner loop whose bounds are computed in a branch or a loop",
        "loop over a fixed range, with the body under an `if`"),
    "picked-component": ("Taichi crashes on the gradient of `{name}`, which changes and has a run-time index",
        "index it only with constants, in `ti.static` loops, or keep it in a field"),
    "fill": ("Taichi refuses `fill` on a scalar field inside a tape",
        "fill it before the tape, or in a kernel of your own"),
    "cleared-gradients": ("Taichi clears the gradients again going backward, so all of them end as zero",
        "remove this call: entering the tape clears them"),
    "stack": ("this loop needs {needed} entries on Taichi's autodiff stack, which has {size}, and Taichi crashes "
        "or gives a wrong gradient",
        "pass `ad_stack_size={enough}` to `ti.init`, or add into a field in a loop that carries no variable"),
    # It gets another gradient.
    "overwrite": ("this changes `{name}` after a read that the gradient needs, and Taichi goes back with the new value",
        "write each element once, before it is read: give `{field}` an axis for the step, or use a second field"),
    "repeated-write": ("Taichi repeats this update of `{name}` going backward, and then reads the result",
        "move the update to a kernel of its own under `@ti.ad.no_grad`, and store what it hands out in a field"),
    "atomic": ("Taichi differentiates this `{name}` as if it were a sum",
        "find the winner under `@ti.ad.no_grad`, and copy its value in a second kernel"),
    "returning": ("Taichi passes no gradient through a kernel that returns a value",
        "return the value from a kernel of its own"),
    "tensor-view": ("`{name}` is a view of a tensor, and in Taichi its gradient does not reach that tensor",
        "pass the whole tensor, with the offset as another argument"),
    "undeclared": ("the gradient passes through `{name}`, which in Taichi has none",
        "make it a field or a `ti.ndarray` with `needs_grad=True`"),
    "scalar-argument": ("the gradient passes through a scalar argument of `{kernel}`, which in Taichi has none",
        "keep the value in a field with `needs_grad=True`, and compute it in a kernel"),
    "returned": ("the gradient passes through what `{kernel}` returns, which in Taichi has none",
        "store the result in a field with `needs_grad=True`, and use it in a kernel"),
    "through-python": ("the gradient of `{name}` passes through Python here, where Taichi loses it",
        "compute it in a kernel, or wrap this step in `ti.ad.grad_replaced` and pass the gradient on by hand"),
    "host-write": ("Python overwrites `{name}` here, but Taichi lets its gradient through to the old value",
        "store it in a kernel"),
    "loaded-input": ("Taichi zeroes the gradient of `{name}` when it goes back over this write",
        "load it before the tape"),
    "no-grad-store": ("this store under `no_grad` ends the gradient of `{name}`, but Taichi lets it through",
        "store into a field that the tape has not used, or make the store outside `no_grad`"),
    "seed": ("Taichi replaces the seed in `{name}.grad` with 1",
        "scale the loss in a kernel, or set the seed and call each kernel's `grad` yourself"),
    "leftover": ("Taichi takes what an earlier tape left in `{name}.grad` as a seed",
        "call `{name}.grad.fill(0)` before each tape"),
    "custom-state": ("in Taichi `{name}` finds fields and arguments as the whole tape left them, not as its call did",
        "keep what it needs where nothing overwrites it, or have it put that back first"),
    "singular": ("the slope of this operation is not finite here, and Taichi multiplies it by zero to get NaN",
        "compute it only under an `if` that excludes the point, or keep away from it, as in `v.norm(1e-12)`"),
    "serial-order": ("Taichi does not reverse a kernel's outermost loop, whose trips depend on each other by `{name}`",
        "put the loop inside `for _ in range(1):`, or launch the kernel once for each trip"),
    "sibling-loops": ("Taichi goes back through these inner loops first to last, though this one uses `{name}` from "
        "an earlier one",
        "give each inner loop an outer loop of its own"),
    "outer-store": ("Taichi runs this store to `{name}` again going backward, and does not differentiate it",
        "move it to a loop of its own"),
    "outer-value": ("this is computed before an inner loop, and Taichi keeps only one trip's part of its gradient",
        "compute it inside the inner loop, from reads of the fields that are inside it too"),
    "last-trip": ("inside this loop, Taichi differentiates {name} with the values of the last trip", _UNROLL),
    "diagonal": ("Taichi's {name} loses part of the gradient where the symmetric factor is diagonal, as it is here",
        "use `ti.polar_decompose`, the trace and the determinant, or write the gradient with `ti.ad.grad_replaced`"),
    "unexplained": ("Taichi gives another gradient for this work",
        "write each element once, before it is read, and keep each kernel to simple nested loops"),
    # Forward mode
    "forward-store": ("under `FwdMode`, Taichi adds to the tangent that `{name}` already has, in place of replacing it",
        "store each element once: give `{name}` an axis for the step"),
    "forward-undeclared": ("the tangent passes through `{name}`, which in Taichi has none",
        "make it a field with `needs_dual=True`"),
    "forward-parameter": ("Taichi's `FwdMode` takes only a scalar field with at most one axis, which `{name}` is not",
        "flatten the parameter"),
    "forward-then-reverse": ("Taichi's tape skips `{kernel}`, since one `FwdMode` has launched it more than once",
        "give the two modes a kernel each, around one `ti.func`"),
    "forward-seed": ("Taichi rounds the seed of `{name}` to f32",
        "use a seed that f32 holds exactly, and scale the result"),
}
# fmt: on


class Problem(NamedTuple):
    """`words` fill in the rule's texts. `related` is another place that takes part, with its label."""

    rule: str
    span: Span | None
    kernel: str | None = None
    words: dict[str, object] | None = None
    related: tuple[str, Span | None] | None = None


def as_findings(problems: Iterable[Problem], symptom: str = "") -> list[Finding]:
    """One for each rule and line, in the order of the lines."""
    found: dict[object, Finding] = {}
    for rule, span, kernel, words, related in problems:
        message, remedy = (text.format(kernel=kernel, **(words or {})) for text in RULES[rule])
        message += f": {symptom}" * bool(symptom)
        notes = [related] if related else []
        made = finding("not-portable", span, message, remedy, kernel=kernel, related=notes, rule=rule)
        found.setdefault((rule, made.file, made.line), made)
    return sorted(found.values(), key=lambda made: (made.file or "", made.line or 0))
