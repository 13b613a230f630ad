"""python -m tests.cuda_host SCRIPT [ARGS]: runs a script through the CUDA back end, whatever arch it asks for."""

import argparse
import os
import sys
from pathlib import Path

from adcc.cli import main as adcc_main
from adcc.driver.script import Script
from adcc.driver.session import Session
from tests.cuda_host import install, toolchain


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.cuda_host", description=__doc__)
    parser.add_argument("--order", type=int, default=2, help="0 counts up, 1 counts down, any other seeds a shuffle")
    parser.add_argument("--deterministic", action="store_true", default=None)
    parser.add_argument("--sanitize", action="store_true", help="under ASan and UBSan, in place of the race check")
    parser.add_argument("script", help="or `adcc`, to run that command with a GPU present")
    parser.add_argument("args", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if options.sanitize and not toolchain.is_sanitized():
        os.execve(sys.executable, sys.orig_argv, toolchain.sanitized_environment())
    install(options.order)
    if options.script == "adcc":
        sys.argv = ["adcc", *options.args]
        return adcc_main()
    arguments = tuple(options.args[options.args[:1] == ["--"] :])
    session = Session(arch="cuda", deterministic=options.deterministic, script_args=arguments)
    return Script(Path(options.script), session).run(as_main=True, keep_compilations=False).exit_status


if __name__ == "__main__":
    sys.exit(main())
