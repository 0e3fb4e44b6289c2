"""`run --stdio`: keeps what a rank writes to descriptors 1 and 2.

The rank's descriptors lead to a *spool*, a file in memory. A small process of its own, the *relay*, reads that, stores
it in the rank's file and passes on to the console what should be shown. A pipe in place of the spool would block the
rank when the relay is slow, and kill it when the relay is gone.
"""
