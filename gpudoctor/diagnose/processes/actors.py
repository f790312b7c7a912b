"""Make one job of a driver and the workers that run its actors and tasks, as Ray's do."""

from gpudoctor.diagnose.processes.roles import can_be_rank, is_service, role_of
from gpudoctor.diagnose.processes.tree import ProcessTree
from gpudoctor.frameworks.registry.known import gather
from gpudoctor.model.job import Job, Placement
from gpudoctor.model.process import Process

_ACTOR_HOSTS = gather(lambda one: one.actor_hosts)


def join_actors(jobs: list[Job], tree: ProcessTree) -> list[Job]:
    """The jobs, with each cluster's lone workers joined to their driver, where it is clear which that is."""
    hosts = [one for one in tree.table.values() if one.name in _ACTOR_HOSTS and not one.dead]
    workers = {host.pid: _workers_of(host, tree) for host in hosts}
    all_workers = {worker.pid for own in workers.values() for worker in own}
    drivers = [one for one in tree.table.values() if one.in_actor_cluster and one.pid not in all_workers]
    for host in hosts:
        if driver := _driver_of(host, drivers, tree, is_only_host=len(hosts) == 1):
            jobs = _join(jobs, driver, host, workers[host.pid], tree)
    return jobs


def _workers_of(host: Process, tree: ProcessTree) -> list[Process]:
    """The topmost processes of the cluster below it. A driver that was submitted runs below one of those."""
    connected = [one for one in tree.descendants(host) if one.in_actor_cluster]
    pids = {one.pid for one in connected}
    return [one for one in connected if not any(above.pid in pids for above in tree.ancestors(one))]


def _driver_of(
    host: Process, drivers: list[Process], tree: ProcessTree, is_only_host: bool
) -> Process | None:
    """The driver that started the cluster; failing that, the only one that could have connected to it."""
    ancestors = {above.pid for above in tree.ancestors(host)}
    candidates = [one for one in drivers if one.pid in ancestors]
    if not candidates and is_only_host:
        candidates = [one for one in drivers if one.pid_namespace == host.pid_namespace]
    return candidates[0] if len(candidates) == 1 and can_be_rank(candidates[0]) else None


def _join(
    jobs: list[Job], driver: Process, host: Process, workers: list[Process], tree: ProcessTree
) -> list[Job]:
    """Workers that form a process group stay the ranks. Without any, the driver is the only rank."""
    family = {driver.pid, *(worker.pid for worker in workers)}
    ours = [job for job in jobs if not family.isdisjoint(job.places)]
    if not ours:
        return jobs
    kept = [job for job in ours if _has_ranks_of_its_own(job, tree)]
    kept = kept or [job for job in ours if driver.pid in job.places] or [_job_of_driver(driver)]
    placed = {pid for job in kept for pid in job.places}
    submitters = {above.pid for above in tree.ancestors(driver)}
    for job in kept:
        job.places.setdefault(driver.pid, Placement("launcher", None))
        for service in _services(host, tree):
            job.places.setdefault(service.pid, Placement("launcher", None))
        for worker in workers:
            if worker.pid not in placed and worker.pid not in submitters:
                job.places[worker.pid] = Placement(role_of(worker), None)
    return [job for job in jobs if family.isdisjoint(job.places)] + kept


def _has_ranks_of_its_own(job: Job, tree: ProcessTree) -> bool:
    if job.numbered_by_launcher or len(job.ranks) > 1:
        return True
    return any(tree.table[pid].communicates for pid in job.ranks)


def _job_of_driver(driver: Process) -> Job:
    return Job(places={driver.pid: Placement("rank", 0)}, world_size=1, numbered_by_launcher=False)


def _services(host: Process, tree: ProcessTree) -> list[Process]:
    """The host, and the cluster's other services here. Their connections show whether it has more nodes."""
    return [one for one in tree.table.values() if one.parent == host.parent and is_service(one)]
