"""How a job would connect some nodes, and the few connections that stand for all of its own."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property

from gpudoctor.diagnose.starts.addresses import AddressBook, addresses_of, interface_facing, is_on_a_subnet_of
from gpudoctor.model.preflight import Backend, Call, NodeFacts
from gpudoctor.model.starts import Endpoint, Interface, gloo_order, is_loopback


class Layout:
    def __init__(
        self,
        nodes: dict[str, NodeFacts],
        master: Endpoint,
        master_was_given: bool = True,
        backend: Backend | None = None,
        some_are_silent: bool = False,
    ) -> None:
        self.nodes, self.master, self.master_was_given = nodes, master, master_was_given
        self.some_are_silent = some_are_silent
        self.book = AddressBook({host: addresses_of(facts.network) for host, facts in nodes.items()})
        can_use_gpus = (
            one.gpus and (one.installed is None or one.installed.has_cuda) for one in nodes.values()
        )
        self.backend: Backend = backend or ("nccl" if any(can_use_gpus) else "gloo")
        # A job on NCCL often has a gloo group too.
        self.libraries: list[Backend] = ["gloo", "nccl"] if self.backend == "nccl" else ["gloo"]

    @cached_property
    def master_host(self) -> str | None:
        """The node that the master's name stands for on most nodes. By default, the first."""
        first = next(iter(self.nodes))
        if not (self.master_was_given or self.some_are_silent) or is_loopback(self.master.address):
            return first
        leads = (
            self.book.leads_to(one, host) for host, facts in self.nodes.items() for one in facts.master[:1]
        )
        named = [host for host, facts in self.nodes.items() if facts.network.is_called(self.master.address)]
        votes = Counter([*named, *filter(None, leads)])
        return max(votes, key=votes.__getitem__, default=None)

    @cached_property
    def misdirected(self) -> list[str]:
        """The nodes on which the master's name is unknown, or stands for another machine."""
        lost = (host for host in self.nodes if self._way_to_master(host) is None)
        return [host for host in lost if host not in self.foreign_ways]

    @cached_property
    def foreign_ways(self) -> dict[str, str]:
        """By node, its address for the master where that is beyond its subnets. A service or NAT may forward it."""
        return {
            host: address
            for host, facts in self.nodes.items()
            if self._way_to_master(host) is None
            for address in reversed(facts.master)
            if self.book.leads_to(address, host) is None and not is_on_a_subnet_of(facts.network, address)
        }

    def calls(self) -> list[Call]:
        """One to the master from each node, and for each library one to each of a node's two neighbours."""
        calls = list(self._calls_to_master())
        for library in self.libraries:
            for position in range(min(len(facts.choices[library]) for facts in self.nodes.values())):
                calls += self._ring(library, position)
        return calls

    def stays_home(self, call: Call) -> bool:
        """Whether the caller would reach itself at the other's address."""
        return call.source != call.target and self.book.leads_to(call.address, call.source) == call.source

    def in_dialling_order(self, library: Backend, hosts: Iterable[str], position: int = 0) -> list[str]:
        """Under gloo, each node dials those before it, and never one after it."""
        if library == "nccl":
            return list(hosts)
        return sorted(
            hosts, key=lambda host: gloo_order(self.nodes[host].choices[library][position].address or "")
        )

    def address_of(self, host: str) -> str:
        return self.nodes[host].choices[self.backend][0].address or ""

    def python_of(self, host: str) -> str:
        installed = self.nodes[host].installed
        return installed.python if installed else ""

    def facing(self, host: str) -> Interface | None:
        """The interface of a node that faces the others."""
        others = (facts.network for other, facts in self.nodes.items() if other != host)
        return interface_facing(self.nodes[host].network, others)

    def _way_to_master(self, host: str) -> str | None:
        """torch tries each address of a name in turn."""
        ways = (one for one in self.nodes[host].master if self.book.leads_to(one, host) == self.master_host)
        return next(ways, None) if self.master_host else None

    def _calls_to_master(self) -> Iterator[Call]:
        """None goes to a machine that was not named, or to a port that another program holds."""
        master = self.master_host
        if master is None or not self.nodes[master].port_is_free:
            return
        facing = self.facing(master)
        fallback = facing.address if facing and not self.master_was_given else None
        for host in self.nodes:
            if address := self._way_to_master(host) or fallback:
                yield Call("store", host, master, address)

    def _ring(self, library: Backend, position: int) -> Iterator[Call]:
        addresses = {host: facts.choices[library][position].address for host, facts in self.nodes.items()}
        ring = self.in_dialling_order(library, filter(addresses.get, addresses), position)
        for place, host in enumerate(ring):
            for other in sorted({(place - 1) % len(ring), (place + 1) % len(ring)} - {place}):
                needed = library == "nccl" or other < place
                yield Call(library, host, ring[other], addresses[ring[other]] or "", needed)
