"""Builds what `adcc compile --arch cuda` wrote against the stand-in, and runs it.

python -m tests.cuda_host.exported build/adcc/example.cu build/adcc/jacobi.cu
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.cuda_host import toolchain


def run(sources, *flags, **options):
    with tempfile.TemporaryDirectory() as folder:
        program = toolchain.build_program([Path(source) for source in sources], Path(folder), flags)
        return subprocess.run([program], check=False, **options)


if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]).returncode)
