"""Times FP6 conversion of 8192 x 8192 floats beside a copy and torchao, and prints JSON.

python -m benchmarks.fp6 THREADS
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torchao.prototype.custom_fp_utils import _f32_to_floatx_unpacked, _floatx_unpacked_to_f32

from lanewise import fp6

SIDE = 8192
ROUNDS = 5


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def main(threads: int) -> None:
    torch.set_num_threads(threads)
    os.environ["LANEWISE_THREADS"] = str(threads)
    x = torch.randn(SIDE, SIDE)
    codes = fp6.encode(x, "e3m2")
    packed = fp6.pack(codes)

    # torchao has no packing, so these convert a code a byte. Uncompiled, they take seconds.
    their_encode = torch.compile(lambda: _f32_to_floatx_unpacked(x, 3, 2))
    their_decode = torch.compile(lambda: _floatx_unpacked_to_f32(codes, 3, 2))
    decoded = fp6.decode(fp6.unpack(packed), "e3m2")
    if not (torch.equal(their_encode(), codes) and torch.equal(their_decode(), decoded)):
        sys.exit("the conversions disagree with torchao's")

    # Each job allocates its result. NumPy's copy gets huge pages, as ours do; torch's may not.
    jobs: dict[tuple[str, str], Callable[[], object]] = {
        ("copy", "torch"): x.clone,
        ("copy", "numpy"): x.numpy().copy,
        ("encode and pack", "lanewise"): lambda: fp6.pack(fp6.encode(x, "e3m2")),
        ("unpack and decode", "lanewise"): lambda: fp6.decode(fp6.unpack(packed), "e3m2"),
        ("encode and pack", "torchao"): their_encode,
        ("unpack and decode", "torchao"): their_decode,
    }
    rounds = [{key: seconds(job) for key, job in jobs.items()} for _ in range(ROUNDS)]
    times = {key: statistics.median(taken[key] for taken in rounds) for key in jobs}
    rows = [{"job": job, "runtime": who, "seconds": taken} for (job, who), taken in times.items()]
    print(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main(int(sys.argv[1]))
