"""Start the driver, then make a context. After each, say so and wait for a line."""

import torch

torch.cuda.is_available()
print("driver-only", flush=True)
input()
torch.cuda.synchronize()
print("bare-context", flush=True)
input()
