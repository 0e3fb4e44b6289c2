"""From Python 3.12 on, a config can give a QueueHandler a listener. dictConfig leaves it to the program to start that.

A program under ``rankfilter run --config`` knows nothing of it, so the set-up starts it, and stops it at exit.
"""

from typing import Any

from rankfilter.process import lifetime
from rankfilter.process.patches import Patches
from rankfilter.write.listeners import is_running


def start(listener: Any, patches: Patches) -> None:
    """A program may start and stop it too, as Python's manual tells it to. Neither is then done twice."""
    start, stop = listener.start, listener.stop

    def start_once() -> None:
        if not is_running(listener):
            listener._thread = None
            start()

    def stop_once() -> None:
        if is_running(listener):
            stop()

    def start_in_the_child() -> None:
        """The parent's thread isn't here, and one of its threads may have held the queue's lock."""
        if type(listener.queue).__module__ == "queue" and listener._thread is not None:
            listener.queue.__init__(getattr(listener.queue, "maxsize", 0))
            start_once()

    def undo() -> None:
        lifetime.after_fork_in_child.remove(start_in_the_child)
        lifetime.at_exit[lifetime.Stage.LOSSES].remove(stop_once)
        stop_once()

    patches.set(listener, "start", start_once)
    patches.set(listener, "stop", stop_once)
    lifetime.at_exit[lifetime.Stage.LOSSES].append(stop_once)
    lifetime.after_fork_in_child.append(start_in_the_child)
    patches.add("the thread of the config's QueueListener", undo)
    start_once()
