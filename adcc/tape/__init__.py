"""Records a program once, as steps, and turns them into the commands of its backward pass. Start at `steps.py`."""
