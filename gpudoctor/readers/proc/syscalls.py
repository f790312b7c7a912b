"""/proc/PID/task/TID/syscall, for the calls that a thread can be blocked in."""

# Name: (x86-64, aarch64).
_NUMBERS = {
    "read": (0, 63), "write": (1, 64), "open": (2, None), "close": (3, 57), "stat": (4, None), "fstat": (5, 80),
    "lstat": (6, None), "poll": (7, None), "munmap": (11, 215), "ioctl": (16, 29), "pread64": (17, 67),
    "pwrite64": (18, 68), "readv": (19, 65), "writev": (20, 66), "access": (21, None), "select": (23, None),
    "sched_yield": (24, 124), "msync": (26, 227), "pause": (34, None), "nanosleep": (35, 101),
    "sendfile": (40, 71), "connect": (42, 203), "accept": (43, 202), "sendto": (44, 206), "recvfrom": (45, 207),
    "sendmsg": (46, 211), "recvmsg": (47, 212), "clone": (56, 220), "vfork": (58, None), "wait4": (61, 260),
    "fcntl": (72, 25), "flock": (73, 32), "fsync": (74, 82), "fdatasync": (75, 83), "ftruncate": (77, 46),
    "rename": (82, None), "mkdir": (83, None), "unlink": (87, None), "readlink": (89, None),
    "rt_sigtimedwait": (128, 137), "rt_sigsuspend": (130, 133), "statfs": (137, 43), "futex": (202, 98),
    "getdents64": (217, 61), "restart_syscall": (219, 128), "clock_nanosleep": (230, 115),
    "epoll_wait": (232, None), "waitid": (247, 95), "openat": (257, 56), "mkdirat": (258, 34),
    "newfstatat": (262, 79), "unlinkat": (263, 35), "renameat": (264, 38), "readlinkat": (267, 78),
    "faccessat": (269, 48), "pselect6": (270, 72), "ppoll": (271, 73), "epoll_pwait": (281, 22),
    "fallocate": (285, 47), "accept4": (288, 242), "renameat2": (316, 276), "statx": (332, 291),
    "clone3": (435, 435), "openat2": (437, 437), "faccessat2": (439, 439),
}  # fmt: skip
_NAMES = {
    machine: {numbers[column]: name for name, numbers in _NUMBERS.items()}
    for column, machine in enumerate(("x86_64", "aarch64"))
}
FD_CALLS = frozenset({
    "read", "write", "pread64", "pwrite64", "readv", "writev", "sendfile", "close", "fstat", "connect", "accept",
    "accept4", "sendto", "recvfrom", "sendmsg", "recvmsg", "fcntl", "flock", "fsync", "fdatasync", "ftruncate",
    "fallocate", "getdents64", "epoll_wait", "epoll_pwait",
})  # fmt: skip
PATH_ARGUMENT = {
    **dict.fromkeys(
        ("open", "stat", "lstat", "access", "rename", "mkdir", "unlink", "readlink", "statfs"), 0
    ),
    **dict.fromkeys(("openat", "openat2", "newfstatat", "statx", "faccessat", "faccessat2", "mkdirat"), 1),
    **dict.fromkeys(("unlinkat", "renameat", "renameat2", "readlinkat"), 1),
}
# Yama hides `syscall` but not `wchan`, whose names vary a little between kernels.
_WCHANS = (
    ("futex", "futex"), ("nanosleep", "nanosleep"), ("poll", "poll"), ("wait_for_partner", "open"),
    ("fifo_open", "open"), ("locks_lock", "flock"), ("flock", "flock"), ("fcntl_setlk", "flock"),
    ("do_wait", "wait4"), ("sk_wait", "recvfrom"), ("pipe_read", "read"), ("pipe_write", "write"),
)  # fmt: skip


def parse_syscall(raw: bytes, machine: str) -> tuple[str, list[int]]:
    number, *fields = raw.split()
    if number == b"running":
        return "running", []
    if number == b"-1":
        return "page-fault", []
    name = _NAMES.get(machine, {}).get(int(number), f"syscall-{int(number)}")
    return name, [int(field, 16) for field in fields[:6]]


def name_from_wchan(wchan: str) -> str | None:
    return next((name for fragment, name in _WCHANS if fragment in wchan), None)
