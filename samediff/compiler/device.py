"""What the device can do."""

import jax


def on_gpu() -> bool:
    """Whether programs run on a GPU."""
    return bool(jax.default_backend() == "gpu")


def has_flash_attention() -> bool:
    """Whether cuDNN's fused attention runs here, which takes an Ampere card or a later one."""
    return on_gpu() and float(getattr(jax.local_devices()[0], "compute_capability", 0)) >= 8
