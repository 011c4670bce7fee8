"""Run the named benchmarks, or all that need no GPU. Each is a module here whose `main` prints its tables."""

import subprocess
import sys

ALL = [
    "parser",
    "prompt",
    "relay",
    "shadow",
    "pair",
    "dialects",
    "load",
    "memory",
    "scale",
    "features",
    "engine",
    "hybrids",
    "enforcement",
    "calls",
    "checks",
    "accuracy",
    "chart",
]

for name in sys.argv[1:] or ALL:
    subprocess.run([sys.executable, "-m", f"tests.bench.{name}"], check=True)
