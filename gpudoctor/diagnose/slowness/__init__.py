"""Who is costing a running job its time, where, and how much."""
