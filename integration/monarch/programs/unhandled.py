"""A failure that nobody handles ends the main program."""

import sys
import time

from monarch.actor import Actor, endpoint, this_proc


class Worker(Actor):
    @endpoint
    def fail(self):
        raise KeyError("a lost key")


try:
    this_proc().spawn("worker", Worker).fail.broadcast()
    for _ in range(1000):
        time.sleep(0.1)
    print("the program went on")
except KeyboardInterrupt:
    print("the program is interrupted")
    sys.exit(7)
