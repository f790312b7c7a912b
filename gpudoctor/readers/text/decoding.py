"""The one place where the bytes of a file or of a program's output become text.

They are UTF-8, unless a byte order mark says UTF-16. A byte that is neither becomes U+FFFD.
"""

from collections.abc import Iterable, Iterator

import webencodings


def decode_blocks(blocks: Iterable[bytes]) -> Iterator[str]:
    text: Iterator[str] = webencodings.iter_decode(blocks, webencodings.UTF8)[0]
    return text


def decode(data: bytes) -> str:
    return "".join(decode_blocks([data]))
