"""The monitor: one thread that looks at its own process about once a second, and tells where it is when it pauses."""
