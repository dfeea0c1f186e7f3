"""Sends CUDA tensors to the kernel in transform.cu and checks its answers: `python peer.py [NAME]`."""

import sys

import torch

import warpring

DEVICE = "cuda:0"
TIMEOUT = 60
# The kernel takes up to 4,096 elements.
LENGTHS = [1, 3, 4, 5, 1000, 4096] * 10


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "transform"
    with warpring.Channel.open(name, device=DEVICE, timeout=TIMEOUT) as channel:
        for number, length in enumerate(LENGTHS):
            # The arithmetic stays on the CPU: a kernel's first launch would stall behind a pending receive.
            vector = torch.randn(length, dtype=torch.float32)
            request = vector.to(DEVICE)
            channel.send(request)
            answer = channel.recv(timeout=TIMEOUT)
            channel.synchronize()
            # Doubling is exact, so a fused multiply-add rounds the same way.
            if answer.dtype != torch.float32 or not torch.equal(answer.cpu(), 2 * vector + 1):
                sys.exit(f"peer.py: answer {number}, of {length} elements, is wrong")
    print(f"{len(LENGTHS)} answers, all correct")


if __name__ == "__main__":
    main()
