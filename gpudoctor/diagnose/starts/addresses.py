"""Whose an address is, and which of a node's addresses the others can be expected to reach."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import islice

from gpudoctor.model.starts import Interface, Network, is_loopback, parse_address

_NODES_TO_COMPARE = 8


class AddressBook:
    """Which node an address belongs to."""

    def __init__(self, addresses: Mapping[str, list[str]]) -> None:
        self._holders: dict[str, set[str]] = defaultdict(set)
        for host, own in addresses.items():
            for address in own:
                self._holders[address].add(host)

    def holders(self, address: str) -> set[str]:
        return self._holders.get(address, set())

    def leads_to(self, address: str, dialled_on: str) -> str | None:
        """The node that `dialled_on` reaches there. Many nodes may have one address, as on Docker's bridge."""
        holders = self.holders(address)
        if is_loopback(address) or dialled_on in holders:
            return dialled_on
        return next(iter(holders)) if len(holders) == 1 else None


def addresses_of(network: Network) -> list[str]:
    return [one.address for one in network.interfaces]


def interface_facing(network: Network, others: Iterable[Network]) -> Interface | None:
    """The interface whose address is most like one of another node's, without being the same."""
    theirs = {address for other in islice(others, _NODES_TO_COMPARE) for address in addresses_of(other)}
    usable = (one for one in network.interfaces if one.running and _is_routable(one.address))
    own = [one for one in usable if one.address not in theirs]
    return max(
        own, key=lambda one: max((_shared_bits(one.address, to) for to in theirs), default=0), default=None
    )


def share_a_subnet(one: Interface, other: Interface) -> bool:
    address = parse_address(one.address)
    if not (address and _is_routable(one.address) and _is_routable(other.address)):
        return False
    return _shared_bits(one.address, other.address) >= max(1, one.prefix) / address.max_prefixlen


def is_on_a_subnet_of(network: Network, address: str | None) -> bool:
    """Whether the node reaches `address` without a router. That of a service or of NAT lies further off."""
    other = Interface("", address or "")
    return any(one.prefix and share_a_subnet(one, other) for one in network.interfaces)


def _is_routable(text: str) -> bool:
    address = parse_address(text)
    return address is not None and not (address.is_loopback or address.is_link_local)


def _shared_bits(one: str, other: str) -> float:
    """The share of their leading bits that two addresses have in common."""
    first, second = parse_address(one), parse_address(other)
    if not (first and second) or first.version != second.version:
        return 0.0
    return 1 - (int(first) ^ int(second)).bit_length() / first.max_prefixlen
