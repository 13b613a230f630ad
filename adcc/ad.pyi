from adcc.lang.ad import *  # noqa: F403  (type checkers need a file for `import adcc.ad`)
