"""1,000 trips of c ← tanh(c) + b on a (2, 3) array."""

from typing import Any

from benchmarks.workloads import Run, normal

TRIPS, START, OFFSET = 1000, normal(2, 3), normal(2, 3, seed=1)


def operations(small: bool) -> float:
    return 0


def with_samediff(small: bool) -> Run:
    from benchmarks.workloads.jax_sides import served
    from samediff import SameDiff

    sd = SameDiff()
    start, offset = sd.placeholder("start", (2, 3)), sd.placeholder("offset", (2, 3))
    final, _ = sd.scan(lambda c, _: (sd.math.tanh(c) + offset, None), start, length=TRIPS)
    return served(sd.build_engine([final]), {"start": START, "offset": OFFSET})


def with_jax(small: bool) -> Run:
    import jax

    from benchmarks.workloads.jax_sides import jitted

    def run(offset: Any, start: Any) -> Any:
        return jax.lax.scan(lambda c, _: (jax.numpy.tanh(c) + offset, None), start, length=TRIPS)[0]

    return jitted(run, OFFSET, START)
