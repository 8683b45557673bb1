"""Tuning of Python's cyclic garbage collector."""

import gc

GC_ALLOCATION_THRESHOLD = 100_000


def raise_gc_threshold() -> None:
    """Collect garbage less often. An entry point or a worker calls this before it imports torch.

    At Python's default threshold, collection takes a quarter of a worker's start-up time.
    """
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
