"""Hugging Face's accelerate. It numbers ranks with torch's own variables."""

from gpudoctor.frameworks.registry.entry import Frames, Framework

FRAMEWORK = Framework(
    launcher_names=("accelerate",),
    launcher_modules=(r"accelerate\.commands\.\w+",),
    packages=("accelerate",),
    launcher_frames=(Frames(r"accelerate/commands/launch\.py$"),),
)
