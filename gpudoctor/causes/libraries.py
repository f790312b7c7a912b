"""Tell the user's own code from the libraries around it."""

import functools
import re
import sys

from gpudoctor.model.stacks import Frame

_INSTALLED = re.compile(r"(?:site|dist)-packages/|/lib(?:64)?/python\d|\.pyx$|^<(?!string|stdin|ipython)")
# py-spy's text shortens an installed package's path to begin at the package.
_PACKAGES = sys.stdlib_module_names | {
    "torch", "transformers", "accelerate", "lightning", "pytorch_lightning", "deepspeed", "triton", "tqdm",
    "numpy", "datasets", "huggingface_hub", "filelock", "requests", "urllib3", "wandb", "ray", "jax",
}  # fmt: skip


def is_users(frame: Frame) -> bool:
    return not frame.native and _is_users_file(frame.file)


@functools.lru_cache(maxsize=4096)
def _is_users_file(file: str) -> bool:
    return not _INSTALLED.search(file) and file.partition("/")[0].removesuffix(".py") not in _PACKAGES
