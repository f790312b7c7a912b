"""TensorFlow."""

from gpudoctor.frameworks.registry.entry import Framework

FRAMEWORK = Framework(
    libraries=("/libtensorflow",),
    gpu_lines=("Created device /",),
)
