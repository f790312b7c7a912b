"""How an attempt ended, as its supervisor saw it. `gpudoctor run` keeps this beside the attempt's output."""

from msgspec import Struct

OUTPUT_FILE = "output.log"
END_FILE = "end.json"


class EndRecord(Struct, kw_only=True):
    returncode: int | None = None  # Minus the signal's number, if one ended it. None if it was not seen.
    stop_signal: str | None = None  # The supervisor was told to stop by this, and passed it on.
    ended_by_supervisor: bool = False  # It had stood still for too long.
