"""`python -m actix_mesh doctor [--json]`: which transports work on this machine, and how to get the others."""

import sys

from . import _native

if sys.argv[1:2] != ["doctor"]:
    asked = sys.argv[1:] in (["-h"], ["--help"])
    print("usage: python -m actix_mesh doctor [--json]", file=sys.stdout if asked else sys.stderr)
    sys.exit(0 if asked else 2)
sys.exit(_native.doctor(sys.argv[2:]))
