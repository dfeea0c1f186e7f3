"""A prefill process lends its paged KV cache, and a decoder gathers each request's pages from it by index.

Nothing is copied but the pages that a request uses, once, straight into the decoder's own cache.
"""

import argparse
import multiprocessing
import os
import sys
import time

import torch

import warpring

TIMEOUT = 120
# Keys and values, for 16 tokens of 8 heads.
PAGE = (2, 16, 8, 128)


def pages_of(request: int, count: int, device: str) -> torch.Tensor:
    """Stands in for the model's prefill. The decoder can make the same to check what it got."""
    generator = torch.Generator(device).manual_seed(request)
    return torch.randn(count, *PAGE, generator=generator, device=device, dtype=torch.bfloat16)


def prefill(ring: str, requests: int, pages: int) -> None:
    with warpring.Producer.open(ring, TIMEOUT) as tx:
        cache = warpring.MemoryPool(tx.device).empty((pages, *PAGE), torch.bfloat16)
        free = torch.randperm(pages).tolist()
        lent: list[tuple[warpring.Loan, list[int]]] = []
        for request in range(requests):
            count = 1 + request * 37 % (pages // 4)
            while len(free) < count:
                loan, used = lent.pop(0)
                loan.wait(TIMEOUT)
                free += used
            used, free = free[:count], free[count:]
            # The loans that are open cover the whole cache, but their decoder reads only the pages that they list.
            cache[used] = pages_of(request, count, tx.device)
            lent.append((tx.share({"cache": cache, "pages": torch.tensor(used)}, tag=request), used))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--pages", type=int, default=2048, help="in the prefill's cache; at least 4")
    arguments = parser.parse_args()
    if arguments.pages < 4:
        parser.error("--pages must be at least 4")
    device, ring = "cuda:0" if torch.cuda.is_available() else "cpu", f"kv-{os.getpid()}"
    options = ring, arguments.requests, arguments.pages
    process = multiprocessing.get_context("spawn").Process(target=prefill, args=options, daemon=True)
    process.start()
    gathered, seconds = 0, 0.0
    with warpring.Consumer.create(ring, device=device) as rx:
        for request in range(arguments.requests):
            rx.peek(TIMEOUT)
            started = time.perf_counter()
            with rx.borrow(tag=request) as lent:
                own = lent["cache"].index_select(0, lent["pages"].to(device))
            rx.synchronize()
            gathered, seconds = gathered + own.nbytes, seconds + time.perf_counter() - started
            if not own.equal(pages_of(request, len(own), device)):
                sys.exit(f"Request {request} got the wrong pages.")
    process.join()
    print(f"Done: every page matched. {gathered / 1e6:.0f} MB on {device} in {seconds * 1e3:.1f} ms of gathering.")


if __name__ == "__main__":
    main()
