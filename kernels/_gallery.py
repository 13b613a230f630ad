"""What the examples' longer runs share: a progress bar, an optimiser and a plot."""

import importlib.util

import numpy as np
from rich.console import Console
from rich.progress import Progress, TextColumn


def rounds(count, losses):
    """Counts the rounds of an optimisation under a progress bar, which shows the last of `losses`."""
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), TextColumn("loss {task.fields[loss]:.3e}")
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("optimising", total=count, loss=np.nan)
        for number in range(count):
            yield number
            progress.update(task, advance=1, loss=losses[-1])
    print(f"loss: {losses[0]:.3e} -> {losses[-1]:.3e} in {count} rounds")


def adam(differentiate, field, *, count, rate):
    """Lowers the loss that `differentiate` returns, having filled `field.grad`. Returns each round's loss."""
    losses, mean, square = [], 0.0, 0.0
    for number in rounds(count, losses):
        values = field.to_numpy()
        losses.append(differentiate())
        gradient = field.grad.to_numpy()
        mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
        step = mean / (1 - 0.9 ** (number + 1)) / (np.sqrt(square / (1 - 0.99 ** (number + 1))) + 1e-12)
        field.from_numpy(values - rate * (1 - number / count) * step)
    return losses


def plot(file, losses, panels, label="loss"):
    """Saves the loss curve, and beside it a panel for each title: an array to show, or a function that draws."""
    if importlib.util.find_spec("matplotlib") is None:
        print("no plot: it needs `pip install matplotlib`")
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.6 * (1 + len(panels)), 3.4), layout="constrained")
    curve, *others = figure.subplots(1, 1 + len(panels))
    curve.semilogy(losses)
    curve.set(title=label, xlabel="round")
    for axes, (title, panel) in zip(others, panels.items(), strict=True):
        axes.set_title(title)
        if callable(panel):
            panel(axes)
        else:
            figure.colorbar(axes.imshow(panel.T, origin="lower"), shrink=0.8)
    figure.savefig(file, dpi=120)
    print(f"wrote {file}")
