"""How much memory the CPU back end may take."""

import os
from pathlib import Path

MEMINFO = Path("/proc/meminfo")
CONTAINER_LIMITS = [
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
]


def host_memory() -> tuple[int, int]:
    """Free and total bytes, as far as the system tells."""
    if not MEMINFO.exists():
        total = 2**62  # Windows: no limit is known
        if hasattr(os, "sysconf"):
            total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return total, total
    lines = [line.split() for line in MEMINFO.read_text().splitlines()]
    sizes = {words[0]: 1024 * int(words[1]) for words in lines}
    settings = [path.read_text().strip() for path in CONTAINER_LIMITS if path.exists()]
    limits = [int(setting) for setting in settings if setting.isdecimal()]  # "max" is no limit
    total = min([sizes["MemTotal:"], *limits])
    free = sizes.get("MemAvailable:", sizes["MemFree:"])
    return min(free, total), total
