from adcc.lang.types import *  # noqa: F403  (type checkers need a file for `import adcc.types`)
