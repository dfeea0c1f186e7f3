// A buffer that is larger than the ring goes from a pool to another process.
#include "check.h"

enum { BYTES = 3 << 20 };

static void consume(void) {
  static unsigned char received[BYTES];
  warpring_consumer* rx;
  OK(warpring_consumer_open("ring", PATIENCE, &rx));
  for (int version = 1; version <= 2; version++) {
    OK(warpring_recv_into(rx, received, BYTES, NULL, PATIENCE, NULL));
    CHECK(received[0] == version && memcmp(received, received + 1, BYTES - 1) == 0);
  }
  warpring_header third;
  OK(warpring_peek(rx, PATIENCE, &third));
  CHECK(third.length == BYTES);
  raise(SIGKILL);
}

int main(void) {
  const pid_t consumer = spawn(consume);
  const warpring_spec spec = {.size = sizeof spec, .slots = 4, .slot_bytes = 256};
  warpring_producer* tx;
  warpring_pool* pool;
  warpring_pool_buffer* buffer;
  warpring_loan* loan;
  void* data;
  OK(warpring_producer_create("ring", &spec, &tx));
  OK(warpring_pool_on_host(&pool));
  FAILS(warpring_pool_alloc(pool, (size_t)1 << 41, &buffer, &data), WARPRING_OUT_OF_MEMORY, "bytes");
  CHECK(buffer == NULL && data == NULL);
  OK(warpring_pool_alloc(pool, BYTES, &buffer, &data));
  OK(warpring_pool_trim(pool));
  warpring_pool_free(pool);
  FAILS(warpring_share(tx, data, BYTES, NULL, PATIENCE, NULL), WARPRING_INVALID, "`loan` is NULL");
  for (int version = 1; version <= 3; version++) {
    memset(data, version, BYTES);
    OK(warpring_share(tx, data, BYTES, NULL, PATIENCE, &loan));
    CHECK(warpring_loan_wait(loan, PATIENCE) == (version < 3 ? WARPRING_OK : WARPRING_PEER_DIED));
    warpring_loan_free(loan);
  }
  CHECK(join(consumer) == -SIGKILL);
  warpring_pool_buffer_free(buffer);
  warpring_producer_free(tx);
  return 0;
}
