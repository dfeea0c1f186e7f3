#include "warpring.cuh"

using namespace warpring;

// Leaves the last answer in `counter`: one for each round, if every message arrived.
extern "C" __global__ void ping(RingConfig out, RingConfig in, u64 rounds, u64* counter) {
  Producer<Thread> tx(out);
  Consumer<Thread> rx(in);
  u64 word = *counter;
  for (u64 round = 0; round < rounds; round++)
    if (tx.send(&word, sizeof word) != Status::Ok || rx.recv(&word, sizeof word) != Status::Ok) return;
  *counter = word;
}

// Adds one to every word until the other side closes.
extern "C" __global__ void echo(RingConfig out, RingConfig in) {
  Producer<Thread> tx(out);
  Consumer<Thread> rx(in);
  u64 word;
  while (rx.recv(&word, sizeof word) == Status::Ok) {
    word++;
    tx.send(&word, sizeof word);
  }
}
