from adcc.lang.math import *  # noqa: F403  (type checkers need a file for `import adcc.math`)
