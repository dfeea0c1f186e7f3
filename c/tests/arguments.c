// A bad argument is a status, and leaves the ring as it was.
#include "check.h"

#define INVALID(call, words) FAILS(call, WARPRING_INVALID, words)
#define SPEC(...) (&(warpring_spec){.size = sizeof(warpring_spec), __VA_ARGS__})
#define HEADER(...) (&(warpring_header){__VA_ARGS__})

static char buffer[128];

static void bad_names_and_specs(void) {
  warpring_producer* tx = (warpring_producer*)buffer;
  INVALID(warpring_producer_create(NULL, NULL, &tx), "`name` is NULL");
  CHECK(tx == NULL);
  INVALID(warpring_producer_create("\xff", NULL, &tx), "UTF-8");
  INVALID(warpring_producer_create("ring", NULL, NULL), "`producer` is NULL");
  INVALID(warpring_producer_create("ring", &(warpring_spec){.slots = 2}, &tx), "`spec->size` is 0");
  INVALID(warpring_producer_create("ring", &(warpring_spec){.size = UINT32_MAX}, &tx), "`spec->size`");
  INVALID(warpring_producer_create("ring", SPEC(.flags = 4), &tx), "flags 0x4");
  INVALID(warpring_producer_create("ring", SPEC(.memory = 4), &tx), "kind of memory");
  INVALID(warpring_producer_create("ring", SPEC(.gpu = 1), &tx), "host memory");
  INVALID(warpring_producer_create("ring", SPEC(.slots = 3), &tx), "power of two");
  FAILS(warpring_producer_create("ring", SPEC(.slots = 1 << 21), &tx), WARPRING_LIMIT, "slots");
  FAILS(warpring_producer_create("ring", SPEC(.memory = WARPRING_MEMORY_GPU, .gpu = 999), &tx), WARPRING_NO_GPU, "GPU");

  warpring_channel channel = {(warpring_producer*)buffer, (warpring_consumer*)buffer};
  INVALID(warpring_channel_open("ring", SPEC(.flags = WARPRING_BROADCAST), 0, &channel), "broadcast");
  CHECK(channel.producer == NULL && channel.consumer == NULL);
  INVALID(warpring_listener_accept(NULL, 0, &channel), "`listener` is NULL");
}

static void structs_from_a_later_header(void) {
  struct {
    warpring_spec known;
    uint64_t added;
  } spec = {{.size = sizeof spec, .slots = 4}, 1};
  struct {
    warpring_info known;
    uint64_t added;
  } info = {{.size = sizeof info}, 1};
  warpring_consumer* rx;
  INVALID(warpring_consumer_create("later", &spec.known, &rx), "this release");
  spec.added = 0;
  OK(warpring_consumer_create("later", &spec.known, &rx));
  OK(warpring_consumer_info(rx, &info.known));
  CHECK(info.known.size == sizeof info && info.known.slots == 4 && info.added == 0);
  INVALID(warpring_consumer_info(rx, &(warpring_info){.size = 8}), "`info->size` is 8");
  INVALID(warpring_consumer_info(rx, NULL), "`info` is NULL");
  warpring_consumer_free(rx);
}

static void bad_messages(warpring_producer* tx, warpring_consumer* rx) {
  INVALID(warpring_send(NULL, buffer, 1, NULL, 0), "`producer` is NULL");
  INVALID(warpring_send(tx, NULL, 1, NULL, 0), "`data` is NULL");
  INVALID(warpring_send(tx, buffer, SIZE_MAX, NULL, 0), "bytes long");
  INVALID(warpring_send(tx, buffer, 1, NULL, -1), "`timeout`");
  INVALID(warpring_send(tx, buffer, 1, NULL, NAN), "`timeout`");
  INVALID(warpring_send(tx, buffer, 4, HEADER(.dtype = 256 + WARPRING_F32), 0), "not a dtype");
  INVALID(warpring_send(tx, buffer, 4, HEADER(.flags = 8), 0), "flags 0x8");
  INVALID(warpring_send(tx, buffer, 4, HEADER(.flags = WARPRING_HAS_SHAPE), 0), "needs a dtype");
  INVALID(warpring_send(tx, buffer, 6, HEADER(.dtype = WARPRING_F32), 0), "`length` is 6");
  warpring_header shaped = {.dtype = WARPRING_U8, .flags = WARPRING_HAS_SHAPE, .dims = 1, .shape = {5}};
  void* slot;
  INVALID(warpring_reserve(tx, 4, &shaped, 0, &slot), "u8[5]");
  INVALID(warpring_reserve(tx, 4, NULL, 0, NULL), "`data` is NULL");
  shaped.dims = WARPRING_MAX_DIMS + 1;
  FAILS(warpring_send(tx, buffer, 5, &shaped, 0), WARPRING_LIMIT, "dimensions");
  INVALID(warpring_recv_into(rx, NULL, 1, NULL, 0, NULL), "`buffer` is NULL");
  INVALID(warpring_peek(rx, 0, NULL), "`header` is NULL");
  INVALID(warpring_borrow(rx, 0, NULL), "`lease` is NULL");
}

static void calls_for_another_driver(warpring_producer* tx, warpring_consumer* rx) {
  INVALID(warpring_stream_send(tx, buffer, 1, NULL, NULL), "the CPU drives");
  INVALID(warpring_stream_recv_into(rx, buffer, 1, NULL, NULL), "the CPU drives");
  INVALID(warpring_producer_synchronize(tx), "the CPU drives");
  INVALID(warpring_consumer_config(rx, buffer, WARPRING_CONFIG_BYTES), "the CPU drives");
  INVALID(warpring_consumer_set_timeout(rx, 1), "the CPU drives");
  const warpring_stream_options options = {.size = sizeof options, .wait = 3};
  INVALID(warpring_producer_for_streams(tx, 0, &options), "way to wait");
  FAILS(warpring_producer_for_streams(tx, 999, NULL), WARPRING_NO_GPU, "GPU");
  FAILS(warpring_consumer_for_kernels(rx, 999), WARPRING_NO_GPU, "GPU");
}

int main(void) {
  bad_names_and_specs();
  structs_from_a_later_header();

  warpring_producer* tx;
  warpring_consumer* rx;
  OK(warpring_producer_create("ring", NULL, &tx));
  OK(warpring_consumer_open("ring", PATIENCE, &rx));
  bad_messages(tx, rx);
  calls_for_another_driver(tx, rx);

  void* slot;
  INVALID(warpring_publish(tx), "no slot reserved");
  INVALID(warpring_producer_close(tx, -1), "`timeout`");
  OK(warpring_reserve(tx, 3, NULL, 0, &slot));
  INVALID(warpring_send(tx, buffer, 1, NULL, 0), "has a slot reserved");
  INVALID(warpring_producer_close(tx, 0), "has a slot reserved");
  memcpy(slot, "ok", 3);
  OK(warpring_publish(tx));
  OK(warpring_recv_into(rx, buffer, 3, NULL, PATIENCE, NULL));
  CHECK(strcmp(buffer, "ok") == 0);

  OK(warpring_producer_close(tx, PATIENCE));
  INVALID(warpring_producer_close(tx, 0), "is over");
  INVALID(warpring_producer_abort(tx), "is over");
  INVALID(warpring_send(tx, buffer, 1, NULL, 0), "is over");
  warpring_producer_free(tx);
  warpring_consumer_free(rx);

  warpring_producer_free(NULL);
  warpring_consumer_free(NULL);
  warpring_listener_free(NULL);
  OK(warpring_release(NULL));
  return 0;
}
