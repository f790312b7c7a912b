"""The catalogue: each cause's code, explanation and remedies, with the signs that give it away."""
