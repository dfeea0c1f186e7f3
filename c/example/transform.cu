// A resident kernel answers each vector x with 2x + 1, until its peer closes. peer.py is that peer.
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>

#include "warpring.cuh"
#include "warpring.h"

constexpr int MOST_ELEMENTS = 4096;
constexpr double TIMEOUT_SECONDS = 60;

// Each wait ends at its end's timeout, and the host learns why from `check`.
__global__ void transform(warpring::RingConfig in, warpring::RingConfig out) {
  using namespace warpring;
  __shared__ float vector[MOST_ELEMENTS];
  Consumer<Block> rx(in);
  Producer<Block> tx(out);
  Header header;
  while (rx.recv(vector, sizeof vector, header) == Status::Ok && header.dtype() == DType::F32) {
    for (u64 i = threadIdx.x; i < header.length / sizeof(float); i += blockDim.x) vector[i] = 2 * vector[i] + 1;
    if (tx.send(vector, header) != Status::Ok) return;
  }
}

[[noreturn]] static void fail(const char* why) {
  std::fprintf(stderr, "transform: %s\n", why);
  std::exit(1);
}

static void require(warpring_status status) {
  if (status != WARPRING_OK) fail(warpring_last_error());
}

static void require_cuda(cudaError_t error) {
  if (error != cudaSuccess) fail(cudaGetErrorString(error));
}

int main(int argc, char** argv) {
  warpring_spec spec = {};
  spec.size = sizeof spec;
  spec.slots = 8;
  spec.slot_bytes = MOST_ELEMENTS * sizeof(float);
  spec.memory = WARPRING_MEMORY_GPU;
  warpring_channel peer;
  require(warpring_channel_create(argc > 1 ? argv[1] : "transform", &spec, TIMEOUT_SECONDS, &peer));

  warpring::RingConfig in, out;
  require(warpring_consumer_for_kernels(peer.consumer, spec.gpu));
  require(warpring_consumer_set_timeout(peer.consumer, TIMEOUT_SECONDS));
  require(warpring_consumer_config(peer.consumer, &in, sizeof in));
  require(warpring_producer_for_kernels(peer.producer, spec.gpu));
  require(warpring_producer_set_timeout(peer.producer, TIMEOUT_SECONDS));
  require(warpring_producer_config(peer.producer, &out, sizeof out));

  transform<<<1, 256>>>(in, out);
  require_cuda(cudaGetLastError());
  require_cuda(cudaDeviceSynchronize());

  require(warpring_producer_check(peer.producer));
  const warpring_status last_receive = warpring_consumer_check(peer.consumer);
  if (last_receive == WARPRING_OK) fail("the peer sent something other than f32");
  if (last_receive != WARPRING_CLOSED) fail(warpring_last_error());
  require(warpring_producer_close(peer.producer, TIMEOUT_SECONDS));
  warpring_producer_free(peer.producer);
  warpring_consumer_free(peer.consumer);
}
