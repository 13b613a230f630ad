"""Hand-made chains: a program runs off a tape, and then each launch's `grad` is called, last first."""

import re

from tests.fuzz.tapes import KERNELS, VIEWS, TapeWriter

# What the chain itself puts back before each call. With the last, it then repeats the launch, as checkpointing does.
PUTS_BACK = ("nothing", "captured values", "everything")

# Off a tape, what this stores in undeclared memory is a constant.
_SPILL = """@ti.kernel
def spill(a: Array, b: Array):
    for i in range(N):
        a[i] = ti.sin(a[i] + b[i])
def captured():
    return RATE, source, settings.dt, settings.shift, weights[1]
def put_back(values):
    global RATE, source
    RATE, source, settings.dt, settings.shift, weights[1] = values
def run():"""


def generate_chain(seed):
    return _ChainWriter(seed).program()


class _ChainWriter(TapeWriter):
    kernels = KERNELS.replace("def run():", _SPILL)

    def views(self):
        return [*super().views(), *[f"spill({self.pick(['c', 'p', self.pick(VIEWS)])}, {self.pick('qyz')})"] * 3]

    def host(self):
        """Only writes that leave the backward pass nothing to do."""
        at, value = self.random.randrange(10), self.number()
        return [f"z[{at}] += {value}", f"c[{at}] = {value}", f"table[{at}] = 2"]


def is_ambiguous(source, error):
    """Whether it was refused for a write by Python after its last launch, which may be meant as a new input."""
    found = re.fullmatch(r"Python overwrote `(\w+)` .* cannot tell which of them is meant", error.diagnostic.message)
    return bool(found and re.search(rf"^    {found[1]}\[\d+\] \+?= \S+\s*\Z", source, re.MULTILINE))


def chain_gradients(program, weights, puts_back):
    names, launches = program.names, []
    captured, put_back = names.get("captured", tuple), names.get("put_back", lambda values: None)
    kernels = {name: names[name] for name in re.findall(r"@ti\.kernel\ndef (\w+)", program.source)}

    def noting(kernel):
        def launch(*args, **kwargs):
            launches.append((kernel, args, kwargs, captured(), puts_back == "everything" and program.values()))
            kernel(*args, **kwargs)

        return launch

    program.reset()
    names.update({name: noting(kernel) for name, kernel in kernels.items()})
    try:
        program.run()
    finally:
        names.update(kernels)
    final = program.values()
    for name in program.inputs:
        program.data[name].grad.from_numpy(weights[name])
    for kernel, args, kwargs, python_values, before in reversed(launches):
        if puts_back != "nothing":
            put_back(python_values)
        if before:
            program.load(before)
            kernel(*args, **kwargs)
        found = program.values() if before else final
        kernel.grad(*args, **kwargs)
        for name, values in program.values().items():
            assert values.tobytes() == found[name].tobytes(), f"`grad` changed the values of {name}"
    if puts_back == "everything":
        program.load(final)
    return {name: program.data[name].grad.to_numpy() for name in program.inputs}
