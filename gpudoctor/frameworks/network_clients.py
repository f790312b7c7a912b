"""Clients for HTTP, object stores, gRPC and Redis."""

from gpudoctor.causes.entry import FrameSign
from gpudoctor.frameworks.registry.entry import Framework

FRAMEWORK = Framework(
    helper_threads=("fsspec/.*",),
    packages=("requests", "urllib3"),
    waits={
        "network-io": (
            FrameSign(r"(^|/)(urllib3/|httpcore/|botocore/|grpc/_channel|redis/connection)"),
            FrameSign(r"fsspec/asyn\.py$", "sync"),
        ),
    },
)
