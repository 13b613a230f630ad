"""Which ways of carrying a gradient a program used: read off its text, or off what its tapes followed."""

import contextlib
import re
from unittest import mock

from adcc.tape.activity import Activity
from tests.fuzz import sparse
from tests.fuzz.chains import PUTS_BACK

_ELEMENT = r"\w\[[\d, ]+\](\[\d\])?"
_IN_FLOWS = {
    "strided views": r"\((w\[1?::|w\.reshape)",
    "overlapping views": r"(?s)\(w\[2 : .*w\[(:N|N:)\]",
    "cleared views": r"\[:\] = 0",
    "from_numpy of a view": r"from_numpy\(w",
    "copy_from": r"copy_from",
    "deepcopy": r"deepcopy",
    "sliced to_numpy": r"from_numpy\(\w\.to_numpy\(\)\[",
    "to_numpy as an argument": r"(blend|pour)\(.*(held|to_numpy)",
    "host operators": r" [/%] | \*\* ",
    "host abs, min and max": r"[ (](abs|min|max)\(",
    "host ti functions": r"ti\.(cos|tanh|exp|sqrt|log|atan2)",
    "host ufuncs": r"np\.",
    "host vectors": r"\.(cross|normalized|dot|norm)\(",
    "values kept over launches": r"(?s)\b([abc]) = .*\n +(blend|pour|scale|relax|push)\(.*\b\1\b[^=]*\b\1\b",
    "scalar results": r"total\(",
    "vector results": r"moments\(",
    "scalar arguments": r"scale\(",
    "vector arguments": r"push\(",
    "captured globals": r"GAIN = \w\[",
    "captured attributes": r"settings\.\w+ = \w\[",
    "element copies": rf"(?m)^ +{_ELEMENT} = {_ELEMENT}$",
    "swaps": rf"{_ELEMENT}, {_ELEMENT} = ",
    "fill": r"\.fill\(",
    "host updates": rf"{_ELEMENT} [-+*/]= ",
    "float as a cut": r"float\(",
}
_IN_CHAINS = {
    "chains in place": r"(narrow|recur|mix)\(",
    "chains of stages": r"step\(",
    "chains on NumPy arrays": r"(mix|weigh|stir)\(.*w",
    "chains through undeclared memory": r"spill\([cw]",
    "chains with changing captures": r"(?s)drift\(\).*(RATE|dt|shift|weights\[1\]|source) = .*drift\(\)",
}
_FOLLOWED = ["undeclared fields", "undeclared ndarrays", "undeclared dead ends"]
_GENERATED = [*_FOLLOWED, "needs_grad=False"]
_MODES = ["forward mode", "second order", "memory limits"]

OF_FAMILY = {
    "control flow": {f"generated {name}" for name in _GENERATED},
    "loops": {f"generated {name}" for name in _GENERATED},
    "tapes": set(),
    "steps": set(),
    "sparse": set(sparse.FEATURES),
    "flows": {*_IN_FLOWS, *_FOLLOWED, "undeclared NumPy arrays", *(f"flows in {mode}" for mode in _MODES)},
    "chains": {*_IN_CHAINS, "chains of generated kernels", *(f"chains that put back {what}" for what in PUTS_BACK)},
}
ALL = set().union(*OF_FAMILY.values())


@contextlib.contextmanager
def watching_tapes():
    """Gives the activity of each tape that ends meanwhile."""
    activities, settle = {}, Activity.settle

    def noting(self):
        activities[self] = None
        settle(self)

    with mock.patch.object(Activity, "settle", noting):
        yield activities


def used(trial, program, activities, modes):
    body = trial.source[trial.source.index("def run") :]
    if trial.family == "sparse":
        return {name for name, pattern in sparse.FEATURES.items() if re.search(pattern, trial.source)}
    if trial.chain:
        found = {name for name, pattern in _IN_CHAINS.items() if re.search(pattern, body)}
        return {f"chains that put back {trial.chain}", *(found if trial.cache else ["chains of generated kernels"])}
    found = set().union(*(_followed(program, activity) for activity in activities))
    if not trial.cache:
        return {f"generated {name}" for name in [*found, *["needs_grad=False"] * ("needs_grad=False" in trial.source)]}
    if trial.family != "flows":
        return set()
    body = body.split("y.to_numpy()\n", 1)[1]  # what all of them start with
    found.update(name for name, pattern in _IN_FLOWS.items() if re.search(pattern, body))
    return found | {f"flows in {mode}" for mode in modes}


def _followed(program, activity):
    kinds = {getattr(item, "_storage", None): type(item).__name__ for item in program.data.values()}
    for storage in activity.stand_ins:
        if storage in kinds and not activity.is_useful(storage):
            yield "undeclared dead ends"
        elif storage in kinds:
            yield "undeclared ndarrays" if "Ndarray" in kinds[storage] else "undeclared fields"
        elif storage.foreign and activity.is_useful(storage):
            yield "undeclared NumPy arrays"
