"""Sets up jbn in a virtual environment, if that is not done yet, and runs one of its commands."""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

COMMANDS = {
    "demo": ("examples", ["jbn.demo"]),
    "bench": ("examples", ["jbn.bench"]),
    "test": ("test", ["pytest", "--numprocesses=auto", "--maxprocesses=4"]),
}
"""The extra that each command needs, and the module that it runs."""


def install(extra: str) -> None:
    """Installs jbn with `extra`, unless pyproject.toml is as it was when that was last done."""
    project = (ROOT / "pyproject.toml").read_bytes()
    stamp = ENVIRONMENT / f"installed-{extra}"
    if stamp.exists() and stamp.read_bytes() == project:
        return
    print(f"Installing jbn[{extra}] in {ENVIRONMENT}", flush=True)
    if not PYTHON.with_name("pip" + PYTHON.suffix).exists():
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--no-compile", "--editable", f".[{extra}]"]
    if subprocess.call(pip, cwd=ROOT):
        sys.exit(f"pip could not install jbn[{extra}].")
    stamp.write_bytes(project)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--extra", choices=["cuda12", "cuda13"], help="also install JAX for a GPU")
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the command")
    options = parser.parse_args()
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"jbn needs Python 3.11 or newer; this is {sys.version.split()[0]}.")
    extra, module = COMMANDS[options.command]
    for needed in filter(None, [extra, options.extra]):
        install(needed)
    directory = ROOT if options.command == "test" else None
    return subprocess.call([PYTHON, "-m", *module, *options.arguments], cwd=directory)


if __name__ == "__main__":
    sys.exit(main())
