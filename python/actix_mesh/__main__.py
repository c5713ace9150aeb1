"""usage: python -m actix_mesh COMMAND

  serve HOST:PORT            run a store and its feeds, for separate programs to attach to; --metrics serves Prometheus
  status                     list your jobs on this host
  status HOST:PORT [--json]  list a mesh's procs and actors, show where those hang, and list a store's members and feeds
  status PID [--stacks]      the same for a process on this host; --stacks shows every Python thread
  doctor [--json]            tell which transports work on this machine, and how to get the others
  doctor --listen HOST:PORT  serve a doctor on another host, which takes --connect HOST:PORT

Each command takes --help.
"""

import signal
import sys

from . import _native, _records


def main(arguments: list[str]) -> int:
    # Python's handler would only run after the command, and raise there.
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    match arguments:
        case ["doctor", *rest]:
            return _native.doctor(rest)
        case ["serve" | "status", *_]:
            _records.forward()
            return _native.store_command(arguments)
        case ["-h" | "--help"]:
            print(__doc__, end="")
            return 0
    print(__doc__, end="", file=sys.stderr)
    return 2


sys.exit(main(sys.argv[1:]))
