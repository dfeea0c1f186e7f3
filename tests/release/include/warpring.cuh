// warpring for your own kernels. Compiles under nvcc, NVRTC and, as plain C++17, g++.
//
//   __global__ void echo(warpring::RingConfig in, warpring::RingConfig out) {
//     warpring::Consumer<warpring::Thread> rx(in);
//     warpring::Producer<warpring::Thread> tx(out);
//     unsigned long long word;
//     while (rx.recv(&word, sizeof word) == warpring::Status::Ok) tx.send(&word, sizeof word);
//   }
//
// docs/kernels.md is the manual. Names in `warpring::detail` may change in any release.

// The crate's `CUDA_HEADER` is these parts joined, so each is skipped once the last is defined.
#ifndef WARPRING_MESSAGE_CUH
#include "warpring/atomics.cuh"
#include "warpring/layout.cuh"
#include "warpring/group.cuh"
#include "warpring/wait.cuh"
#include "warpring/packet.cuh"
#include "warpring/slot.cuh"
#include "warpring/message.cuh"
#endif
