"""The node's GPUs and their driver, from what Linux keeps in memory.

`/proc/driver/nvidia/gpus/*/information` has the model's name. But to read it wakes the GPU and asks the driver, which
a faulty GPU can block. So a model goes by its PCI id.
"""

import os
from collections import Counter
from contextlib import suppress

from rankfilter.process.small_files import text_in

_MAKERS = {"nvidia": "NVIDIA", "amdgpu": "AMD"}  # By the name of the kernel's driver.


def describe(root: str = "/sys") -> dict[str, str]:
    """Such as `8 x NVIDIA 10de:2330` and `550.54.15`. What is unknown is empty."""
    models: Counter[str] = Counter()
    versions = []
    for driver, maker in _MAKERS.items():
        folder = f"{root}/bus/pci/drivers/{driver}"
        with suppress(OSError):
            models.update(f"{maker} {_pci_id(f'{folder}/{name}')}" for name in os.listdir(folder) if ":" in name)
        versions.append(text_in(f"{root}/module/{driver}/version"))
    gpu = ", ".join(f"{count} x {model}" for model, count in sorted(models.items()))
    return {"gpu": gpu, "driver": ", ".join(filter(None, versions))}


def _pci_id(device: str) -> str:
    return ":".join(text_in(f"{device}/{part}").removeprefix("0x") for part in ("vendor", "device"))
