"""python -m tests.passes.text_cases: writes into each file of `cases/` what its pass makes now. Read the diff.

A file is named PASS.WHAT.ir, or PASS.WHAT.cuda.ir. It has a kernel, the line `# gives`, and the pass's product.
"""

from pathlib import Path

from adcc.compiler.options import Options
from adcc.compiler.passes import PASSES, Context, Unit, Variant
from adcc.ir.printer import format_kernel
from adcc.ir.reader.kernels import read_kernels
from adcc.ir.verify import verify

CASES = sorted(Path(__file__).with_name("cases").glob("*.ir"))
SEPARATOR = "\n# gives\n"


def product(case):
    (listing,) = read_kernels(case.read_text().partition(SEPARATOR)[0], str(case))
    name, arch = case.name.partition(".")[0], "cuda" if ".cuda" in case.suffixes else "cpu"
    options = Options(arch, **{"deterministic": arch == "cpu", **listing.options})
    context = Context(options, Variant("adjoint", listing.duals), vector_bits=256)
    return format_kernel(verify(PASSES[arch][name](Unit(verify(listing.kernel)), context).kernel))


if __name__ == "__main__":
    for case in CASES:
        case.write_text(case.read_text().partition(SEPARATOR)[0] + SEPARATOR + product(case))
