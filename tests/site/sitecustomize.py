"""Makes torch's import a third cheaper in each Python that a test with the marker `torch` starts.

That third goes to the garbage collector, which walks through torch's objects again and again, and once more at exit.
"""

import gc
import sys
from importlib.machinery import PathFinder


class TorchFinder:
    def find_spec(self, name, path=None, target=None):
        if name not in ("torch", "torch._dynamo") or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_without_the_collector(module):
            was_enabled = gc.isenabled()
            gc.disable()
            try:
                execute(module)
            finally:
                gc.freeze()
                if was_enabled:
                    gc.enable()

        spec.loader.exec_module = execute_without_the_collector
        return spec


sys.meta_path.insert(0, TorchFinder())
