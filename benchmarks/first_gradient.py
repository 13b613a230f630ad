"""python first_gradient.py WORKLOAD: prints the seconds that its first gradient takes, with the disk cache on."""

import importlib
import sys
from pathlib import Path

from race import seconds

import adcc

sys.modules["taichi"] = adcc
sys.path.insert(0, str(Path(__file__).parent / "programs"))
workload = importlib.import_module(sys.argv[1])
adcc.init(default_fp=getattr(adcc, workload.DTYPE))
print(seconds(workload.build().gradient))
