// The stream and kernel calls, between two processes on GPU 0. c/example/CMakeLists.txt builds it.
#include "check.h"

#include <cuda_runtime.h>

#include <string>
#include <vector>

#include "warpring.cuh"

#define CUDA(call) CHECK((call) == cudaSuccess)

namespace {

constexpr size_t MOST_BYTES = 3 << 20;
// Empty, a packet, one slot, a few, and more than the ring.
constexpr size_t LENGTHS[] = {0, 8, 4096, 100003, MOST_BYTES};

std::string name;
warpring_memory memory;

warpring_spec spec() { return {sizeof(warpring_spec), 0, 16, 64 << 10, memory, 0}; }

struct Device {
  Device() {
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CUDA(cudaMalloc(&out, MOST_BYTES));
    CUDA(cudaMalloc(&in, MOST_BYTES));
  }
  cudaStream_t stream;
  void *out, *in;
};

warpring_channel connect(decltype(warpring_channel_open) how) {
  const warpring_spec ring = spec();
  warpring_channel channel;
  OK(how(name.c_str(), &ring, PATIENCE, &channel));
  return channel;
}

void for_streams(warpring_channel channel, const warpring_stream_options* options) {
  OK(warpring_producer_for_streams(channel.producer, 0, options));
  OK(warpring_consumer_for_streams(channel.consumer, 0, options));
  OK(warpring_producer_set_timeout(channel.producer, PATIENCE));
  OK(warpring_consumer_set_timeout(channel.consumer, PATIENCE));
}

void hang_up(warpring_channel channel) {
  warpring_producer_free(channel.producer);
  warpring_consumer_free(channel.consumer);
}

void echo_on_a_stream() {
  const Device device;
  const warpring_channel peer = connect(warpring_channel_open);
  const warpring_stream_options options = {sizeof options, WARPRING_WAIT_PARK, 4};
  for_streams(peer, &options);
  warpring_header header;
  warpring_status status;
  while ((status = warpring_stream_peek(peer.consumer, device.stream, PATIENCE, &header)) == WARPRING_OK) {
    OK(warpring_stream_recv_into(peer.consumer, device.in, header.length, &header, device.stream));
    OK(warpring_stream_send(peer.producer, device.in, header.length, &header, device.stream));
  }
  CHECK(status == WARPRING_CLOSED);
  OK(warpring_producer_abort(peer.producer));
  hang_up(peer);
}

void ask_on_a_stream() {
  const Device device;
  const warpring_channel peer = connect(warpring_channel_create);
  for_streams(peer, nullptr);
  FAILS(warpring_send(peer.producer, "x", 1, nullptr, 0), WARPRING_INVALID, "handed to streams");
  FAILS(warpring_producer_for_kernels(peer.producer, 0), WARPRING_INVALID, "handed to streams");
  FAILS(warpring_stream_send(peer.producer, nullptr, 1, nullptr, device.stream), WARPRING_INVALID, "NULL");
  warpring_header header;
  FAILS(warpring_stream_peek(peer.consumer, device.stream, MOMENT, &header), WARPRING_TIMED_OUT, "20ms");

  for (const size_t length : LENGTHS) {
    std::vector<unsigned char> sent(length), received(length);
    for (size_t i = 0; i < length; i++) sent[i] = (i + length) % 251;
    header = {0, length, WARPRING_U8, WARPRING_HAS_TAG | WARPRING_HAS_SHAPE, 2, {1, length}};
    const warpring_header* described = length == 8 ? nullptr : &header;
    CUDA(cudaMemcpyAsync(device.out, sent.data(), length, cudaMemcpyHostToDevice, device.stream));
    OK(warpring_stream_send(peer.producer, device.out, length, described, device.stream));
    OK(warpring_stream_recv_into(peer.consumer, device.in, length, described, device.stream));
    OK(warpring_producer_synchronize(peer.producer));
    OK(warpring_consumer_synchronize(peer.consumer));
    CUDA(cudaMemcpy(received.data(), device.in, length, cudaMemcpyDeviceToHost));
    CHECK(received == sent);
  }
  OK(warpring_flush(peer.producer, PATIENCE));
  OK(warpring_producer_close(peer.producer, PATIENCE));

  // The abort may be known before the call is enqueued, or only once it has run.
  warpring_status status = warpring_stream_recv_into(peer.consumer, device.in, 8, nullptr, device.stream);
  if (status == WARPRING_OK) status = warpring_consumer_synchronize(peer.consumer);
  FAILS(status, WARPRING_PEER_DIED, "gave up");
  CHECK(warpring_consumer_check(peer.consumer) == WARPRING_PEER_DIED);
  hang_up(peer);
}

__global__ void add_one(warpring::RingConfig in, warpring::RingConfig out) {
  warpring::Consumer<> rx(in);
  warpring::Producer<> tx(out);
  uint64_t word;
  if (rx.recv(&word, sizeof word) != warpring::Status::Ok) return;
  word++;
  tx.send(&word, sizeof word);
}

void answer_in_a_kernel() {
  const warpring_channel peer = connect(warpring_channel_open);
  OK(warpring_producer_for_kernels(peer.producer, 0));
  OK(warpring_consumer_for_kernels(peer.consumer, 0));
  warpring::RingConfig in, out;
  FAILS(warpring_producer_config(peer.producer, &out, sizeof out - 1), WARPRING_INVALID, "80 bytes");
  FAILS(warpring_producer_abort(peer.producer), WARPRING_INVALID, "handed to kernels");
  OK(warpring_producer_config(peer.producer, &out, sizeof out));
  const auto launch = [&](double timeout) {
    OK(warpring_consumer_set_timeout(peer.consumer, timeout));
    OK(warpring_consumer_config(peer.consumer, &in, sizeof in));
    add_one<<<1, 1>>>(in, out);
    CUDA(cudaGetLastError());
    CUDA(cudaDeviceSynchronize());
    return warpring_consumer_check(peer.consumer);
  };
  OK(launch(PATIENCE));
  FAILS(launch(MOMENT), WARPRING_TIMED_OUT, "20ms");
  OK(warpring_producer_check(peer.producer));
  OK(warpring_producer_close(peer.producer, PATIENCE));
  hang_up(peer);
}

void ask_on_the_cpu() {
  const warpring_channel peer = connect(warpring_channel_create);
  warpring_info info = {sizeof info};
  OK(warpring_consumer_info(peer.consumer, &info));
  CHECK(memory == WARPRING_MEMORY_GPU ? info.memory != WARPRING_MEMORY_HOST : info.memory == memory);
  uint64_t word = 41;
  OK(warpring_send(peer.producer, &word, sizeof word, nullptr, PATIENCE));
  OK(warpring_recv_into(peer.consumer, &word, sizeof word, nullptr, PATIENCE, nullptr));
  CHECK(word == 42);
  CHECK(warpring_recv_into(peer.consumer, &word, sizeof word, nullptr, PATIENCE, nullptr) == WARPRING_CLOSED);
  hang_up(peer);
}

template <uint32_t rank>
void reduce_on_a_stream() {
  warpring_group *host, *group;
  OK(warpring_group_join(name.c_str(), rank, 2, PATIENCE, &host));
  OK(warpring_group_for_streams(host, 0, &group));
  float values[3] = {rank + 1.0f}, *on_gpu;
  CHECK(cudaMalloc(&on_gpu, sizeof values) == cudaSuccess);
  CHECK(cudaMemcpy(on_gpu, values, sizeof values, cudaMemcpyDefault) == cudaSuccess);
  OK(warpring_all_reduce(group, on_gpu + 1, on_gpu, 1, WARPRING_F32, WARPRING_SUM, 0, nullptr));
  OK(warpring_group_send(group, on_gpu, sizeof(float), 1 - rank, nullptr));
  OK(warpring_group_recv(group, on_gpu + 2, sizeof(float), 1 - rank, nullptr));
  OK(warpring_group_synchronize(group));
  CHECK(cudaMemcpy(values, on_gpu, sizeof values, cudaMemcpyDefault) == cudaSuccess);
  CHECK(values[1] == 3 && values[2] == 2 - rank);
  OK(warpring_barrier(host, nullptr));
  warpring_group_free(group);
  warpring_group_free(host);
}

// Both sides are children, since CUDA cannot start in the child of a process that used it.
void pair_up(const char* what, void (*one)(), void (*other)()) {
  name = "c-gpu-test-" + std::to_string(getpid()) + "-" + what + std::to_string(memory);
  const pid_t first = spawn(one), second = spawn(other);
  const int codes[] = {join(first), join(second)};
  CHECK(codes[0] == 0 && codes[1] == 0);
  fprintf(stderr, "ok: %s, memory kind %u\n", what, memory);
}

}  // namespace

int main() {
  pair_up("group", reduce_on_a_stream<0>, reduce_on_a_stream<1>);
  for (const warpring_memory kind : {WARPRING_MEMORY_GPU, WARPRING_MEMORY_GPU_IPC, WARPRING_MEMORY_HOST}) {
    memory = kind;
    pair_up("streams", ask_on_a_stream, echo_on_a_stream);
    pair_up("kernel", ask_on_the_cpu, answer_in_a_kernel);
  }
}
