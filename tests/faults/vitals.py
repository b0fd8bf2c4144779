"""What a process holds, and whether that has stopped growing."""

from pathlib import Path
from statistics import median

MIB = 1 << 20


def of_process(pid):
    folder = Path("/proc", str(pid))
    status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
    return {
        "memory": sum(int(status[name].split()[0]) for name in ("RssAnon", "VmSwap")) * 1024,
        "descriptors": len(list((folder / "fd").iterdir())),
        "threads": int(status["Threads"]),
    }


def growth(series):
    """From the middle third of a run to its last. The first third is for caches to fill."""
    third = len(series) // 3
    return median(series[-third:]) - median(series[third:-third])


def still_growing(samples, allowed):
    """`samples` holds a series for each (owner, what), and `allowed` a growth for each what."""
    grown = {key: growth(series) for key, series in samples.items()}
    return {key: by for key, by in grown.items() if by > allowed[key[1]]}
