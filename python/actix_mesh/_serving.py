"""Runs one actor on its thread, from its constructor to its clean-up.

The thread opens the actor's mailbox, and has a server build the actor and take its calls until it is asked to stop.

Invariants:

- Calls start in the order in which they arrived, and each gets one reply, whatever it raises.
- The actor's exposures and the actor itself are gone before the mailbox closes, and only then does anyone hear that it
  has stopped, or that its constructor failed.

Every spawned proc imports this module, so slow imports wait until they are needed.
"""

import _pickle
import gc
import sys
import threading

from . import _context, _exit, _files, _gpu, _inheritance, _native
from ._endpoints import endpoints_of
from ._raised import describe, log_untold
from ._server import HOOKS, PlainServer, Server, is_async
from ._shape import Point


def start(request: _native.StartRequest) -> None:
    _gpu.adopt()
    thread = threading.Thread(target=_run, args=(request,), name=f"actor {request.name}", daemon=True)
    thread.start()
    _exit.actor_threads.add(thread)


def _run(request: _native.StartRequest) -> None:
    if not request.open_mailbox():
        return

    # The recipe brings the mesh's real sizes. These only serve to describe a failure before that.
    scope = _context.Scope(request.name, Point({"ranks": request.rank + 1}, request.rank))
    _context.current.set(scope)

    failure = None
    recipe = None
    try:
        recipe = _Recipe(request, scope)
        scope.server = _server_for(recipe)
        scope.server.serve(recipe.build)
    except BaseException as error:
        failure = describe("the event loop" if recipe and recipe.is_built else "__init__()", error)
    finally:
        try:
            if scope.server:
                scope.server.release()
            _native.drop_exposures(scope.number).get()
            if recipe:
                recipe.release()
        finally:
            _native.close_mailbox()

    if failure and recipe and recipe.is_built:
        log_untold(failure)
    elif failure:
        # Only now, so that the spawner can use the name again at once.
        request.fail(failure)


def _server_for(recipe: "_Recipe") -> Server:
    hooks = filter(None, (getattr(recipe.cls, name, None) for name in HOOKS))
    if not any(map(is_async, [*recipe.endpoints.values(), *hooks])):
        return PlainServer(recipe.cls, recipe.endpoints)

    from ._async_server import AsyncServer

    return AsyncServer(recipe.cls, recipe.endpoints)


class _Recipe:
    """What an actor is built from. It lets go of the arguments, which may be large, once they are used."""

    def __init__(self, request: _native.StartRequest, scope: _context.Scope) -> None:
        self._request = request
        self.is_built = False
        self._actor: list[object] = []
        """Empty, or the actor."""

        scope.point.sizes, path, arguments, logging, store, pickled = request.take_recipe()
        _inheritance.follow_search_path(path)
        _inheritance.follow_arguments(arguments)
        _inheritance.follow_store(store)
        self.cls, self._args, self._kwargs = _pickle.loads(pickled)
        # After the imports that this has made, which set their libraries' own levels.
        _inheritance.follow_logging(logging)

        self.endpoints = {name: getattr(self.cls, name) for name in endpoints_of(self.cls)}

    def build(self) -> object:
        actor = self.cls(*self._args, **self._kwargs)
        self._args = None
        self._kwargs = None

        self.is_built = True
        self._actor.append(actor)
        self._request.succeed()
        return actor

    def release(self) -> None:
        """Lets go of the actor. One in a reference cycle would keep its memory and its files past its end."""
        # The list and the argument are two references.
        if self._actor and sys.getrefcount(self._actor[0]) > 2:
            with _files.held():
                self._actor.clear()
                gc.collect()
        self._actor.clear()
