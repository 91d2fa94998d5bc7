"""Progress bars."""

from __future__ import annotations

__lazy_modules__ = ["tqdm.auto"]


from tqdm.auto import tqdm

_DELAY_SECONDS = 2


def make_progress_bar(enabled: bool | None, unit: str, total: int | None = None) -> tqdm:
    """With `enabled=None` the bar appears only after a delay."""
    delay = _DELAY_SECONDS if enabled is None else 0
    return tqdm(total=total, unit=unit, delay=delay, disable=enabled is False)
