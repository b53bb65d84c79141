"""Progress bars, for a terminal or a notebook."""

import warnings
from typing import Any


def progress_bar(*args: Any, **options: Any) -> Any:
    """tqdm's. A notebook that lacks widgets gets a bar of text, and no complaint."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")
        from tqdm.auto import tqdm
    return tqdm(*args, **options)
