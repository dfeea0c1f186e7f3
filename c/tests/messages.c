// Every way to move a message between two processes on the CPU.
#include "check.h"

enum { SLOTS = 4, SLOT_BYTES = 256, LONG_BYTES = 100003 };
static unsigned char sent[LONG_BYTES], received[LONG_BYTES];
static const float matrix[2][3] = {{1, 2, 3}, {4, 5, 6}};
// By dtype code.
static const size_t element_bytes[] = {1, 8, 4, 2, 2, 1, 1, 1, 2, 4, 8, 1, 2, 4, 8, 1, 8, 16};
enum { DTYPES = sizeof element_bytes / sizeof *element_bytes };

static void produce(void) {
  warpring_producer* tx;
  OK(warpring_producer_open("ring", INFINITY, &tx));
  OK(warpring_send(tx, "hello", 5, NULL, PATIENCE));
  OK(warpring_send(tx, NULL, 0, NULL, PATIENCE));
  OK(warpring_send(tx, sent, LONG_BYTES, NULL, PATIENCE));

  const warpring_header tensor = {
      .tag = 7, .dtype = WARPRING_F32, .flags = WARPRING_HAS_TAG | WARPRING_HAS_SHAPE, .dims = 2, .shape = {2, 3}};
  OK(warpring_send(tx, matrix, sizeof matrix, &tensor, PATIENCE));
  for (warpring_dtype dtype = 0; dtype < DTYPES; dtype++) {
    const warpring_header scalar = {.dtype = dtype, .flags = dtype ? WARPRING_HAS_SHAPE : 0};
    OK(warpring_send(tx, sent, element_bytes[dtype], &scalar, PATIENCE));
  }

  void* slot;
  OK(warpring_reserve(tx, 3, NULL, PATIENCE, &slot));
  OK(warpring_unreserve(tx));
  for (uint64_t tag = 0; tag < 2; tag++) {
    const warpring_header tagged = {.tag = tag, .flags = WARPRING_HAS_TAG};
    OK(warpring_reserve(tx, SLOT_BYTES, &tagged, PATIENCE, &slot));
    memcpy(slot, sent + tag, SLOT_BYTES);
    OK(warpring_publish(tx));
  }
  OK(warpring_flush(tx, PATIENCE));
  OK(warpring_producer_close(tx, PATIENCE));
  warpring_producer_free(tx);
}

static void receive_bytes(warpring_consumer* rx) {
  warpring_header found;
  OK(warpring_recv_into(rx, received, 5, NULL, PATIENCE, &found));
  CHECK(memcmp(received, "hello", 5) == 0 && found.length == 5 && found.flags == 0 && found.dtype == WARPRING_UNTYPED);
  OK(warpring_recv_into(rx, NULL, 0, NULL, PATIENCE, NULL));
  OK(warpring_recv_into(rx, received, LONG_BYTES, NULL, PATIENCE, NULL));
  CHECK(memcmp(received, sent, LONG_BYTES) == 0);
}

static void receive_tensors(warpring_consumer* rx) {
  warpring_header header;
  OK(warpring_peek(rx, PATIENCE, &header));
  CHECK(header.length == sizeof matrix && header.dtype == WARPRING_F32 && header.tag == 7);
  CHECK(header.flags == (WARPRING_HAS_TAG | WARPRING_HAS_SHAPE));
  CHECK(header.dims == 2 && header.shape[0] == 2 && header.shape[1] == 3);
  const warpring_header integers = {.dtype = WARPRING_I32};
  FAILS(warpring_recv_into(rx, received, header.length, &integers, PATIENCE, NULL), WARPRING_MISMATCH, "f32[2, 3]");
  OK(warpring_recv_into(rx, received, header.length, &header, PATIENCE, &header));
  CHECK(memcmp(received, matrix, sizeof matrix) == 0);
  for (warpring_dtype dtype = 0; dtype < DTYPES; dtype++) {
    OK(warpring_recv_into(rx, received, element_bytes[dtype], NULL, PATIENCE, &header));
    CHECK(header.dtype == dtype && header.dims == 0 && header.flags == (dtype ? WARPRING_HAS_SHAPE : 0));
  }
}

static void receive_in_place(warpring_consumer* rx) {
  warpring_lease* leases[2];
  for (int i = 0; i < 2; i++) OK(warpring_borrow(rx, PATIENCE, &leases[i]));
  for (int i = 1; i >= 0; i--) {
    const void* data;
    warpring_header header;
    OK(warpring_lease_read(leases[i], &data, &header));
    CHECK(header.length == SLOT_BYTES && header.flags == WARPRING_HAS_TAG && header.tag == (uint64_t)i);
    CHECK(memcmp(data, sent + i, SLOT_BYTES) == 0);
    OK(warpring_release(leases[i]));
  }
}

int main(void) {
  for (size_t i = 0; i < LONG_BYTES; i++) sent[i] = (unsigned char)(i % 251);
  const pid_t producer = spawn(produce);
  const warpring_spec spec = {.size = sizeof spec, .slots = SLOTS, .slot_bytes = SLOT_BYTES};
  warpring_consumer* rx;
  OK(warpring_consumer_create("ring", &spec, &rx));
  warpring_info info = {.size = sizeof info};
  OK(warpring_consumer_info(rx, &info));
  CHECK(info.slots == SLOTS && info.slot_bytes == SLOT_BYTES && info.memory == WARPRING_MEMORY_HOST && !info.flags);

  receive_bytes(rx);
  receive_tensors(rx);
  receive_in_place(rx);
  FAILS(warpring_recv_into(rx, received, 1, NULL, PATIENCE, NULL), WARPRING_CLOSED, "was closed");
  CHECK(join(producer) == 0);
  warpring_consumer_free(rx);
  return 0;
}
