"""What `import taichi` finds in a new process of a script that adcc runs. It puts adcc in its own place."""

from adcc.driver.alias import become_worker

become_worker()
