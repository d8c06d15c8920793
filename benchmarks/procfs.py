"""Readings of CPU time and memory, from /proc."""

import contextlib
import os
import resource
from pathlib import Path

TICK = 1 / os.sysconf("SC_CLK_TCK")


def stat_fields(pid: int) -> list[str]:
    """/proc/PID/stat from the state field on, so that index 1 is the parent."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def family(root: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError, IndexError):
            children.setdefault(int(stat_fields(pid)[1]), []).append(pid)
    members = [root]
    for pid in members:
        members += children.get(pid, [])
    return members


def cpu_reading(root: int) -> tuple[float, float]:
    """Seconds of CPU, twice: exact over live threads, and in ticks with the dead included."""
    exact = ticks = 0
    for pid in family(root):
        with contextlib.suppress(OSError):
            ticks += sum(map(int, stat_fields(pid)[11:15]))
        for thread in Path(f"/proc/{pid}/task").glob("*/schedstat"):
            with contextlib.suppress(OSError):
                exact += int(thread.read_text().split()[0])
    return exact / 1e9, ticks * TICK


def cpu_since(root: int, before: tuple[float, float]) -> float:
    exact, coarse = (now - then for now, then in zip(cpu_reading(root), before, strict=True))
    return coarse if coarse > exact + 3 * TICK else exact  # threads or children have exited


def memory_mib(root: int, key: str) -> float:
    total = 0
    for pid in family(root):
        with contextlib.suppress(OSError):
            lines = Path(f"/proc/{pid}/status").read_text().splitlines()
            total += sum(int(line.split()[1]) for line in lines if line.startswith(key))
    return total / 1024


def machine_busy() -> float:
    """Seconds for which all cores were busy, or stolen, since boot."""
    ticks = list(map(int, Path("/proc/stat").read_text().split()[1:9]))
    return (sum(ticks) - ticks[3] - ticks[4]) * TICK


def reaped_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
