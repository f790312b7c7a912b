"""The NVIDIA driver's Xid codes, and what each says about who is to blame."""

from typing import Literal

from msgspec import Struct

Blame = Literal["hardware", "application", "warning", "consequence", "unknown"]


class Xid(Struct, frozen=True):
    meaning: str
    blame: Blame
    action: str


_RESET = "drain the node and reset the GPU"
_RESTART = "restart the job"
_DEBUG = "debug the job's kernels; suspect the GPU only if different jobs fail on it"
_NVLINK = Xid("NVLink fault", "hardware", "drain the node, reset the GPU and check its links")
_FIRMWARE = Xid("the GPU's firmware stopped answering", "hardware", _RESET)

UNKNOWN_XID = Xid("not in gpudoctor's table", "unknown", "look it up in NVIDIA's Xid catalog")
# NVSwitch numbers its faults differently, but says in each line whether it is fatal.
FATAL_SXID = Xid("fatal NVSwitch fault", "hardware", "drain the node, and reset its GPUs and switches")
MINOR_SXID = Xid("NVSwitch fault that is not fatal", "warning", "nothing now; watch for more")

XIDS: dict[int, Xid] = {
    8: Xid("the GPU stopped making progress", "application", _RESTART),
    13: Xid("a kernel used a bad address or instruction", "application", _DEBUG),
    31: Xid("a kernel caused a GPU page fault", "application", _DEBUG),
    32: Xid("corrupt command stream", "application", _RESTART),
    43: Xid("a channel stopped after a software fault", "application", _DEBUG),
    45: Xid("channels torn down after a kill or an earlier fault", "consequence", "follow any other Xid"),
    48: Xid("double-bit ECC error", "hardware", _RESET),
    62: Xid("an internal microcontroller halted", "hardware", _RESET),
    63: Xid("a memory row is marked for remapping", "warning", "reset the GPU when it is next idle"),
    64: Xid("a bad memory row could not be remapped", "hardware", "drain the node and contact the vendor"),
    68: Xid("video decoder exception", "application", _RESTART),
    69: Xid("graphics engine class error", "application", _RESTART),
    74: _NVLINK,
    79: Xid(
        "the GPU fell off the bus", "hardware", "drain and reboot the node; check power and PCIe if it recurs"
    ),
    92: Xid("many single-bit ECC errors", "warning", "nothing now; watch for more"),
    94: Xid("contained memory error", "hardware", "restart the job; reset the GPU when it is next idle"),
    95: Xid("uncontained memory error", "hardware", _RESET),
    109: Xid("context switch timed out", "application", "restart the job; reset the GPU if it recurs"),
    119: _FIRMWARE,
    120: _FIRMWARE,
    121: Xid("corrected error on the chip-to-chip link", "warning", "nothing now; watch for more"),
    136: Xid("link training failed", "hardware", _RESET),
    137: Xid("NVLink privilege error", "application", _DEBUG),
    140: Xid("unrecovered ECC error", "hardware", _RESET),
    143: Xid("the GPU failed to initialise", "hardware", _RESET),
    144: _NVLINK,
    145: _NVLINK,
    149: _NVLINK,
    154: Xid("the driver's advice after another Xid", "consequence", "do what the line says"),
}
