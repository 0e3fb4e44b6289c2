"""The environment variables that change how a job computes or communicates. All others are left out."""

import os
import re

from rankfilter.schema import DUMP_PREFIX, DUMP_VARIABLES, digest
from rankfilter.signs.secrets import kind_of_name

_PREFIXES = (
    *("TORCH_", "PYTORCH_", "TORCHDYNAMO_", "TORCHINDUCTOR_", "TRITON_", "XLA_", "NVTE_"),
    *("NCCL_", "RCCL_", "GLOO_", "UCX_", "FI_", "NVSHMEM_"),
    *("CUDA_", "CUBLAS_", "CUDNN_", "HIP_", "ROCR_", "HSA_"),
)
_NAMES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "PYTHONHASHSEED", "NVIDIA_TF32_OVERRIDE", "JAX_PLATFORMS")
_SET_BY_AN_IMPORT = ("TORCHINDUCTOR_CACHE_DIR",)  # Ranks would seem to differ by what they have imported so far.
_SECRET_NAME = re.compile(r"SECRET|PASSW|CREDENTIAL|_(?:TOKEN|KEYS?|PASS|PWD|PIN|AUTH|CREDS?|COOKIE)\d*(?:_|$)")
_URL_WITH_CREDENTIALS = re.compile(r"://[^@?]{0,2000}[@?]")


def that_matter() -> list[tuple[str, str]]:
    """Their names and values, in the order of the names."""
    return [(name, _shown(name, value)) for name, value in sorted(os.environ.items()) if _matters(name, value)]


def _matters(name: str, value: str) -> bool:
    is_set_by_run = name in DUMP_VARIABLES and value.endswith(DUMP_PREFIX)
    return (name.startswith(_PREFIXES) or name in _NAMES) and not (is_set_by_run or name in _SET_BY_AN_IMPORT)


def _shown(name: str, value: str) -> str:
    is_secret = kind_of_name(name) or _SECRET_NAME.search(name.upper()) or _URL_WITH_CREDENTIALS.search(value)
    return digest(value) if is_secret else value
