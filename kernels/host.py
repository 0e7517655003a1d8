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
        total = (
            os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            if hasattr(os, "sysconf")
            else 2**62
        )
        return total, total
    sizes = {
        line.split()[0]: 1024 * int(line.split()[1]) for line in MEMINFO.read_text().splitlines()
    }
    settings = [path.read_text().strip() for path in CONTAINER_LIMITS if path.exists()]
    total = min(
        [sizes["MemTotal:"], *map(int, filter(str.isdecimal, settings))]
    )  # "max" is no limit
    return min(sizes.get("MemAvailable:", sizes["MemFree:"]), total), total
