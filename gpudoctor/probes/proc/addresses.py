"""This node's network addresses."""

import socket


def own_addresses() -> list[str]:
    """The IPv4 and IPv6 addresses of all its interfaces."""
    import psutil  # It is slow to load, and a look at one node needs it only for RAS.

    everywhere = (one for card in psutil.net_if_addrs().values() for one in card)
    return [one.address for one in everywhere if one.family in (socket.AF_INET, socket.AF_INET6)]
