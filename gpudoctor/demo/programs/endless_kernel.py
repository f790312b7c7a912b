"""A kernel runs for about a minute, and the host waits for its result."""

import torch

from gpudoctor.demo.programs.loop import ready

loss = torch.ones(1, device="cuda")
loss.item()
torch.cuda._sleep(120 * 10**9)  # Clock cycles. It ends by itself, in case a kill does not free the card.
ready()
print(loss.item())
