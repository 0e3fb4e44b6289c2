"""`run --stdio`: also saves what C++ code and subprocesses write to a rank's descriptors 1 and 2.

The descriptors lead to pipes. A small process, the *relay*, reads those and does for that text what the rank does for
its own prints. It outlives the rank, and so saves the last words of an abort.
"""
