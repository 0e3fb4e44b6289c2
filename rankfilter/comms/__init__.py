"""Times every collective of torch.distributed. Only the names in ``__all__`` are public."""

from rankfilter.comms.profiler import Profiler, profile

__all__ = ["Profiler", "profile"]
