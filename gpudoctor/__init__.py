"""Find out why a GPU training job hung or died, and who still holds the GPUs.

The names here are for use inside a training job. They need only the standard library, and each is
loaded when it is first used.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpudoctor.injob.attempts import attempt, attempt_store
    from gpudoctor.injob.gpu_fds import close_gpu_fds, guard_forks
    from gpudoctor.injob.monitor import fork_and_monitor
    from gpudoctor.injob.stack_dumps import enable_stack_dumps
else:
    _MODULES = {
        "attempt": "attempts",
        "attempt_store": "attempts",
        "close_gpu_fds": "gpu_fds",
        "enable_stack_dumps": "stack_dumps",
        "fork_and_monitor": "monitor",
        "guard_forks": "gpu_fds",
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(__import__(f"gpudoctor.injob.{_MODULES[name]}", fromlist=[name]), name)

    def __dir__():
        return __all__


__all__ = [
    "attempt",
    "attempt_store",
    "close_gpu_fds",
    "enable_stack_dumps",
    "fork_and_monitor",
    "guard_forks",
]
