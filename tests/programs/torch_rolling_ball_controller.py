"""The rolling balls, launched by a torch controller that receives the gradient."""

import runpy

import numpy as np
import torch
from oracles import check, complex_step

balls = runpy.run_module("rolling_ball_continue")
speed, twin, start = balls["speed"], balls["twin"], np.arcsinh(balls["V0"])

knobs = torch.tensor(start, requires_grad=True)
command = torch.sinh(knobs)
speed.from_torch(command.detach())
balls["differentiate"](balls["launch"])
command.backward(speed.grad.to_torch())
check("grad knobs", knobs.grad.numpy(), complex_step(lambda k: twin(np.sinh(k))[0], start))
