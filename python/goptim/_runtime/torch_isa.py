"""Whether torch can use the CPU's own instructions for products of 16-bit floats.

Ask only once products are under way: oneDNN reads its limit once, and a program may still want to set it.
"""

import functools
import os
import platform

import torch

# Under these limits oneDNN still offers bfloat16, but emulates it.
_EMULATING_LIMITS = ("AVX512_CORE", "AVX512_CORE_VNNI")


def uses_onednn(dtype: torch.dtype) -> bool:
    """With the instructions or by emulating them. Otherwise torch has only plain loops."""
    if not torch.backends.mkldnn.is_available():
        return False
    onednn = torch.ops.mkldnn
    return bool(onednn._is_mkldnn_bf16_supported() if dtype == torch.bfloat16 else onednn._is_mkldnn_fp16_supported())


@functools.cache
def has_instructions(dtype: torch.dtype) -> bool:
    if not uses_onednn(dtype):
        return False
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return True
    # oneDNN also takes both dtypes where the CPU can only convert them. Every x86 CPU that multiplies either has this.
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    return torch.cpu._is_avx512_bf16_supported() and limit.upper() not in _EMULATING_LIMITS


@functools.cache
def uses_avx2() -> bool:
    """Whether torch's own kernels do, which then use F16C too."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
