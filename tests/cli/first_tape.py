"""Runs a script as usual to the end of its first tape, and prints as JSON what an exported example should."""

import json
import sys
from pathlib import Path

import numpy as np

from adcc.driver.inventory import Inventory
from adcc.driver.script import Script, StopScript
from adcc.driver.session import Session
from adcc.ir.nodes import GRAD
from adcc.lang.ad.handlers import TapeHandler, handling_tapes


class Measure(TapeHandler):
    def end(self, loss, recorder):
        super().end(loss, recorder)
        self.loss, self.storages = loss.values.item(), list(recorder.storages)
        self.norms = [
            s.channels[GRAD] is not None and np.linalg.norm(s.channel(GRAD).astype(float)) for s in self.storages
        ]
        raise StopScript


if __name__ == "__main__":
    script = Script(Path(sys.argv[1]), Session(arch="cpu", script_args=tuple(sys.argv[2:])))
    with handling_tapes(measure := Measure()):
        script.run(as_main=True)
    names = (f"norm of {name}.grad" for name in map(Inventory(script).name_of, measure.storages))
    print(json.dumps({"loss": measure.loss} | dict(zip(names, map(float, measure.norms), strict=True))))
