"""A kernel runs for an hour, and the host waits for its result."""

import torch

from gpudoctor.demo.programs.loop import ready

loss = torch.ones(1, device="cuda")
loss.item()
torch.cuda._sleep(3600 * 10**9)
ready()
print(loss.item())
