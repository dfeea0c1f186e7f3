// Broadcasts, channels and listeners.
#include "check.h"

enum { PEERS = 3, ROUNDS = 200 };

static void subscribe(void) {
  warpring_consumer* rx;
  OK(warpring_consumer_open("news", PATIENCE, &rx));
  for (int round = 0, word; round < ROUNDS; round++) {
    OK(warpring_recv_into(rx, &word, sizeof word, NULL, PATIENCE, NULL));
    CHECK(word == round);
  }
  CHECK(warpring_recv_into(rx, NULL, 0, NULL, PATIENCE, NULL) == WARPRING_CLOSED);
  warpring_consumer_free(rx);
}

static void broadcast(void) {
  pid_t peers[PEERS];
  for (int i = 0; i < PEERS; i++) peers[i] = spawn(subscribe);
  const warpring_spec spec = {.size = sizeof spec, .flags = WARPRING_BROADCAST, .slots = 8};
  warpring_producer* tx;
  OK(warpring_producer_create("news", &spec, &tx));
  OK(warpring_wait_for_consumers(tx, PEERS, PATIENCE));
  warpring_info info = {.size = sizeof info};
  OK(warpring_producer_info(tx, &info));
  CHECK(info.consumers == PEERS && info.flags == WARPRING_BROADCAST);
  for (int round = 0; round < ROUNDS; round++) OK(warpring_send(tx, &round, sizeof round, NULL, PATIENCE));
  OK(warpring_producer_close(tx, PATIENCE));
  warpring_producer_free(tx);
  for (int i = 0; i < PEERS; i++) CHECK(join(peers[i]) == 0);
}

static void hang_up(warpring_channel channel) {
  warpring_producer_free(channel.producer);
  warpring_consumer_free(channel.consumer);
}

static void ask(void) {
  warpring_channel server;
  OK(warpring_channel_open("adder", NULL, PATIENCE, &server));
  for (int round = 0; round < ROUNDS; round++) {
    int word = getpid() + round;
    OK(warpring_send(server.producer, &word, sizeof word, NULL, PATIENCE));
    OK(warpring_recv_into(server.consumer, &word, sizeof word, NULL, PATIENCE, NULL));
    CHECK(word == getpid() + round + 1);
  }
  hang_up(server);
}

// Answers one request, or hangs up and returns 0 if the client has.
static int answer(warpring_channel client) {
  int word;
  const warpring_status status = warpring_recv_into(client.consumer, &word, sizeof word, NULL, PATIENCE, NULL);
  if (status == WARPRING_CLOSED) return hang_up(client), 0;
  OK(status);
  word++;
  OK(warpring_send(client.producer, &word, sizeof word, NULL, PATIENCE));
  return 1;
}

static void serve_alone(warpring_channel client, pid_t peer) {
  int answers = 0;
  while (answer(client)) answers++;
  CHECK(answers == ROUNDS && join(peer) == 0);
}

static void serve_together(warpring_listener* listener) {
  pid_t peers[PEERS];
  warpring_event joined[PEERS];
  for (int i = 0; i < PEERS; i++) peers[i] = spawn(ask);
  for (int count = 0, left = 0; left < PEERS;) {
    warpring_event event;
    OK(warpring_listener_wait(listener, PATIENCE, &event));
    if (event.kind == WARPRING_EVENT_JOINED) {
      CHECK(count < PEERS);
      joined[count++] = event;
      continue;
    }
    CHECK(event.kind == WARPRING_EVENT_READY && !event.channel.producer && !event.channel.consumer);
    for (int i = 0; i < count; i++)
      if (joined[i].client == event.client) left += !answer(joined[i].channel);
  }
  for (int i = 0; i < PEERS; i++) CHECK(join(peers[i]) == 0);
}

int main(void) {
  broadcast();

  warpring_channel client;
  pid_t peer = spawn(ask);
  OK(warpring_channel_create("adder", NULL, PATIENCE, &client));
  serve_alone(client, peer);

  warpring_listener* listener;
  OK(warpring_listener_bind("adder", NULL, &listener));
  peer = spawn(ask);
  OK(warpring_listener_accept(listener, PATIENCE, &client));
  serve_alone(client, peer);
  serve_together(listener);
  warpring_listener_free(listener);
  return 0;
}
