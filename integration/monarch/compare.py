"""Runs each of programs/*.py on real Monarch, and on actix_mesh with only its imports changed, and compares the output.

    python integration/monarch/compare.py [--record] [--monarch PYTHON] [NAME...]

This interpreter must have actix_mesh. Without --monarch, Monarch is installed in a temporary venv. --record writes
Monarch's output to recorded/, which is what pytest compares ours with. The programs run in namespaces that have only
loopback, which needs root or user namespaces.
"""

import argparse
import difflib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
MONARCH = "torchmonarch==0.7.0"
LIMIT = 300
"""Seconds for one program."""


def names():
    return sorted(path.stem for path in (HERE / "programs").glob("*.py"))


def recording(name):
    return HERE / "recorded" / f"{name}.txt"


def port(name, folder):
    """Writes a copy of the program in which only the imports differ."""
    source = (HERE / "programs" / f"{name}.py").read_text()
    source = re.sub(r"^from monarch\b", "from actix_mesh.monarch", source, flags=re.MULTILINE)
    source = re.sub(r"^import monarch\.\w+$", "from actix_mesh import monarch", source, flags=re.MULTILINE)

    path = Path(folder) / f"{name}.py"
    path.write_text(source)
    return path


def run(*command):
    """What the program printed along with its exit status, and its stderr."""
    ended = subprocess.run(["timeout", "--signal=KILL", str(LIMIT), *command], capture_output=True, text=True)
    return f"{ended.stdout}exit status {ended.returncode}\n", ended.stderr


def run_isolated(python, script):
    """The kernel ends whatever the program leaves behind."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    unshare = ["unshare", *user, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return run(*unshare, "sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh", python, script)


def install_monarch(folder):
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", MONARCH, "numpy"], check=True)
    return folder / "bin/python"


def is_same(name, theirs, other, label):
    lines = difflib.unified_diff(theirs.splitlines(True), other.splitlines(True), f"{name} on Monarch", label)
    sys.stdout.writelines(lines)
    return theirs == other


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--monarch", metavar="PYTHON")
    parser.add_argument("names", nargs="*", metavar="NAME", default=names())
    options = parser.parse_args()

    differing = 0
    with tempfile.TemporaryDirectory() as folder:
        monarch = options.monarch or install_monarch(Path(folder) / "venv")
        for name in options.names:
            theirs, their_log = run_isolated(monarch, HERE / "programs" / f"{name}.py")
            ours, our_log = run_isolated(sys.executable, port(name, folder))
            if options.record:
                recording(name).write_text(theirs)

            recorded = recording(name).read_text()
            if is_same(name, theirs, ours, "on actix_mesh") and is_same(name, theirs, recorded, "as recorded"):
                print(f"{name}: the same {len(ours.splitlines())} lines", flush=True)
            else:
                print(f"Monarch's stderr:\n{their_log}\nOur stderr:\n{our_log}", flush=True)
                differing += 1

    sys.exit(differing and f"{differing} programs differ")


if __name__ == "__main__":
    main()
