"""What torch and NCCL record about collectives."""
