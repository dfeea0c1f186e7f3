// Timeouts, lost peers, forks and panics.
#include "check.h"

#include <pthread.h>

static const warpring_spec two_slots = {.size = sizeof two_slots, .slots = 2, .slot_bytes = 64};
static char byte;

static void timeouts(void) {
  warpring_producer* tx;
  warpring_consumer* rx;
  FAILS(warpring_consumer_open("slow", MOMENT, &rx), WARPRING_TIMED_OUT, "20ms");
  OK(warpring_producer_create("slow", &two_slots, &tx));
  FAILS(warpring_wait_for_consumers(tx, 1, MOMENT), WARPRING_TIMED_OUT, "slow");
  OK(warpring_consumer_open("slow", PATIENCE, &rx));
  FAILS(warpring_recv_into(rx, &byte, 1, NULL, 0, NULL), WARPRING_TIMED_OUT, "slow");
  for (int i = 0; i < 2; i++) OK(warpring_send(tx, "a", 1, NULL, 0));
  FAILS(warpring_send(tx, "b", 1, NULL, MOMENT), WARPRING_TIMED_OUT, "slow");
  FAILS(warpring_flush(tx, MOMENT), WARPRING_TIMED_OUT, "slow");
  OK(warpring_recv_into(rx, &byte, 1, NULL, 0, NULL));
  OK(warpring_send(tx, "b", 1, NULL, PATIENCE));
  warpring_consumer_free(rx);
  FAILS(warpring_producer_close(tx, PATIENCE), WARPRING_CLOSED, "slow");
  warpring_producer_free(tx);

  warpring_listener* listener;
  warpring_event event;
  OK(warpring_listener_bind("quiet", NULL, &listener));
  FAILS(warpring_listener_wait(listener, MOMENT, &event), WARPRING_TIMED_OUT, "quiet");
  FAILS(warpring_producer_create("quiet", NULL, &tx), WARPRING_NAME_IN_USE, "quiet");
  FAILS(warpring_consumer_open("quiet", PATIENCE, &rx), WARPRING_REFUSED, "quiet");
  warpring_listener_free(listener);
}

static warpring_producer* send_one_and_reserve(void) {
  warpring_producer* tx;
  void* slot;
  OK(warpring_producer_open("doomed", PATIENCE, &tx));
  OK(warpring_send(tx, "z", 1, NULL, PATIENCE));
  OK(warpring_reserve(tx, 1, NULL, PATIENCE, &slot));
  return tx;
}

static void die(void) {
  send_one_and_reserve();
  raise(SIGKILL);
}

static void give_up(void) { OK(warpring_producer_abort(send_one_and_reserve())); }

static void leave(void) { warpring_producer_free(send_one_and_reserve()); }

static void lose(void (*peer)(void), int exit_code, warpring_status status, const char* words) {
  warpring_consumer* rx;
  OK(warpring_consumer_create("doomed", &two_slots, &rx));
  CHECK(join(spawn(peer)) == exit_code);
  OK(warpring_recv_into(rx, &byte, 1, NULL, PATIENCE, NULL));
  CHECK(byte == 'z');
  FAILS(warpring_recv_into(rx, &byte, 1, NULL, PATIENCE, NULL), status, words);
  warpring_consumer_free(rx);
}

static warpring_producer* inherited_producer;
static warpring_lease* inherited_lease;

static void use_inherited(void) {
  const void* data;
  FAILS(warpring_send(inherited_producer, "x", 1, NULL, 0), WARPRING_FORKED, "fork");
  // Reading a lease in a forked child is a documented panic in Rust.
  FAILS(warpring_lease_read(inherited_lease, &data, NULL), WARPRING_PANIC, "forked child");
  CHECK(warpring_release(inherited_lease) == WARPRING_FORKED);
  warpring_producer_free(inherited_producer);
}

static void fork_and_panic(void) {
  warpring_consumer* rx;
  OK(warpring_producer_create("parent", NULL, &inherited_producer));
  OK(warpring_consumer_open("parent", PATIENCE, &rx));
  OK(warpring_send(inherited_producer, "p", 1, NULL, PATIENCE));
  OK(warpring_borrow(rx, PATIENCE, &inherited_lease));
  CHECK(join(spawn(use_inherited)) == 0);
  warpring_consumer_free(rx);
  warpring_producer_free(inherited_producer);

  const void* data;
  OK(warpring_lease_read(inherited_lease, &data, NULL));
  CHECK(*(const char*)data == 'p');
  OK(warpring_release(inherited_lease));
}

static void* fail_elsewhere(void* unused) {
  CHECK(strcmp(warpring_last_error(), "") == 0);
  FAILS(warpring_consumer_check(NULL), WARPRING_INVALID, "`consumer`");
  return unused;
}

static void each_thread_has_its_own_text(void) {
  pthread_t thread;
  CHECK(warpring_publish(NULL) == WARPRING_INVALID);
  CHECK(pthread_create(&thread, NULL, fail_elsewhere, NULL) == 0 && pthread_join(thread, NULL) == 0);
  CHECK(strcmp(warpring_last_error(), "`producer` is NULL") == 0);
}

// Thread-local storage is gone by now.
static void fail_at_exit(void) { CHECK(warpring_publish(NULL) == WARPRING_INVALID && warpring_last_error() != NULL); }

int main(void) {
  timeouts();
  lose(die, -SIGKILL, WARPRING_PEER_DIED, "died");
  lose(give_up, 0, WARPRING_PEER_DIED, "gave up");
  lose(leave, 0, WARPRING_CLOSED, "was closed");
  fork_and_panic();
  each_thread_has_its_own_text();
  return atexit(fail_at_exit);
}
