"""python worker.py LIBRARY: runs each script named on stdin under `taichi` or `adcc`, and answers with a line of JSON.

The library is imported once. Each script gets a fork, since Taichi often ends with a signal.
"""

import importlib
import json
import os
import runpy
import signal
import sys
import tempfile
import traceback

SECONDS = 120


def _run(path):
    signal.alarm(SECONDS)
    sys.argv, sys.path[0] = [path], os.path.dirname(path)
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as request:
        return int(bool(request.code))
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def outcome(path):
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+", errors="replace") as err:
        if not (child := os.fork()):
            os.dup2(out.fileno(), 1)
            os.dup2(err.fileno(), 2)
            status = _run(path)
            sys.stdout.flush()
            os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        out.seek(0)
        err.seek(0)
        return {"status": status, "stdout": out.read(), "stderr": err.read()[-2000:]}


def main(library):
    os.environ.update(TI_SKIP_VERSION_CHECK="ON", TI_OFFLINE_CACHE="0", ENABLE_TAICHI_HEADER_PRINT="0")
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    if library == "adcc":
        importlib.import_module("adcc.ad")  # and with it most of the compiler
        importlib.import_module("adcc.driver.alias").stand_in_for_taichi({})
    else:
        sys.modules["adcc"] = importlib.import_module("taichi")
    for line in iter(sys.stdin.readline, ""):
        print(json.dumps(outcome(line.strip())), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
