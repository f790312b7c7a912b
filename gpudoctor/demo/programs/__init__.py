"""One program for each scenario. Each really hangs, or only seems to."""
