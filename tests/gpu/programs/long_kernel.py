"""The host waits for a kernel that runs for about a minute."""

import card
import torch

loss = torch.ones(1, device="cuda")
loss.item()
torch.cuda._sleep(120 * 10**9)
card.ready("host")
loss.item()
