"""Inject random faults into healthy torch jobs, and score gpudoctor's answers against what was injected."""
