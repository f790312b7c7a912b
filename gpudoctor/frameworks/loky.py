"""loky, the pool of processes behind joblib."""

from gpudoctor.frameworks.registry.entry import Framework

FRAMEWORK = Framework(part_commands=("loky.backend.popen_loky_posix", "loky.backend.resource_tracker"))
