"""A folder for `sys.path`, which `spawn` and `forkserver` hand on to their workers. Internal."""
