"""An asyncio server runs one model for many clients. It batches the requests that are waiting, and goes on when a
client is killed. Never run it under MPS, where killing a busy client can take the others with it.
"""

import argparse
import asyncio
import contextlib
import itertools
import multiprocessing

import torch

import warpring

WIDTH, LARGEST_BATCH = 1024, 64
# Seconds for which a request waits for others to share its batch.
LINGER = 0.001
Request = tuple[torch.Tensor, asyncio.Future[torch.Tensor]]


def new_model(device: str) -> torch.nn.Module:
    torch.manual_seed(0)
    layers = torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU(), torch.nn.Linear(WIDTH, WIDTH)
    return torch.nn.Sequential(*layers).to(device).requires_grad_(False)


class Server:
    def __init__(self, device: str) -> None:
        self.device, self.model = device, new_model(device)
        self.requests: asyncio.Queue[Request] = asyncio.Queue()
        self.batches: list[int] = []

    async def run_batches(self) -> None:
        while True:
            batch = [await self.requests.get()]
            await asyncio.sleep(LINGER)
            while len(batch) < LARGEST_BATCH and not self.requests.empty():
                batch.append(self.requests.get_nowait())
            outputs = self.model(torch.stack([features for features, _ in batch]))
            for (_, answer), output in zip(batch, outputs, strict=True):
                answer.set_result(output)
            self.batches.append(len(batch))

    async def serve(self, client: warpring.Channel) -> None:
        try:
            while True:
                # A request of another shape is refused here, and never reaches a batch.
                features, answer = torch.empty(WIDTH, device=self.device), asyncio.get_running_loop().create_future()
                await client.recv_into_async(features)
                self.requests.put_nowait((features, answer))
                await client.send_async(await answer)
        except warpring.Closed:
            pass
        except warpring.Error as error:
            print(f"dropped a client: {error}")
        finally:
            client.abort()


def ask(device: str, requests: int | None) -> None:
    """With no number of requests, it asks until it is killed."""
    model = new_model(device)
    with warpring.Channel.open("model", 120, device=device, slots=4, slot_bytes=4 * WIDTH) as server:
        for _ in range(requests) if requests else itertools.count():
            features = torch.randn(WIDTH, device=device)
            server.send(features)
            torch.testing.assert_close(server.recv(120), model(features), atol=1e-4, rtol=1e-4)


async def main(arguments: argparse.Namespace) -> None:
    server, context = Server(arguments.device), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "warpring"])
    counts = [None, *[arguments.requests] * (arguments.clients - 1)]
    victim, *others = [context.Process(target=ask, args=(arguments.device, count), daemon=True) for count in counts]
    batcher = asyncio.create_task(server.run_batches())
    with contextlib.closing(
        warpring.Listener.bind("model", device=arguments.device, slots=4, slot_bytes=4 * WIDTH)
    ) as listener:
        for client in victim, *others:
            client.start()
        channels = [await listener.accept_async(120) for _ in counts]
    async with asyncio.TaskGroup() as serving:
        for channel in channels:
            serving.create_task(server.serve(channel))
        async with asyncio.timeout(120):
            while sum(server.batches) < arguments.requests:
                await asyncio.sleep(0.001)
        victim.kill()
    batcher.cancel()
    for client in others:
        client.join()
    assert all(client.exitcode == 0 for client in others), "a client failed"
    print(f"{sum(server.batches)} requests in {len(server.batches)} batches; the other clients got every answer right")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--clients", type=int, default=8, help="one of them is killed")
    parser.add_argument("--requests", type=int, default=200, help="from each client")
    asyncio.run(main(parser.parse_args()))
