"""Two threads take two locks in opposite order."""

import threading

from gpudoctor.demo.programs.loop import train

cache_lock, stats_lock, both_hold_one = threading.Lock(), threading.Lock(), threading.Barrier(2)


def evict() -> None:
    with cache_lock:
        both_hold_one.wait()
        stats_lock.acquire()


def record_stats() -> None:
    threading.Thread(target=evict, name="evictor", daemon=True).start()
    with stats_lock:
        both_hold_one.wait()
        cache_lock.acquire()


train(record_stats)
