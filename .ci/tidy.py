"""Runs clang-tidy in parallel on the given C files, or on all, with the flags that setup.py builds with.

.clang-tidy makes every finding an error, the compiler's -Wall and -Wextra among them.
"""

import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BUILD = runpy.run_path("setup.py")
CLANG_TIDY = Path(sys.executable).with_name("clang-tidy")


def is_clean(source: Path) -> bool:
    command = [CLANG_TIDY, "--quiet", source, "--", *BUILD["flags_for"](source)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stdout or done.stderr, end="", flush=True)
    return done.returncode == 0


def main() -> int:
    native = (None, BUILD["target_architecture"]())
    sources = [Path(name) for name in sys.argv[1:]] or sorted(Path("csrc").rglob("*.c"))
    sources = [source for source in sources if BUILD["isa_of"](source)[0] in native]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = sum(pool.map(is_clean, sources))
    print(f"clang-tidy: {clean} of {len(sources)} files are clean")
    return clean != len(sources)


if __name__ == "__main__":
    sys.exit(main())
