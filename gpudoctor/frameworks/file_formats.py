"""Libraries that read data files: h5py, Pillow and NumPy."""

from gpudoctor.causes.entry import FrameSign
from gpudoctor.frameworks.registry.entry import Framework

FRAMEWORK = Framework(
    packages=("numpy",),
    waits={
        "file-io": (
            FrameSign(
                r"h5py/|PIL/Image(File)?\.py$|numpy/lib/_?npyio", "open load __getitem__", generic=True
            ),
        )
    },
)
