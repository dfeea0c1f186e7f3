// Four ranks, of which one dies and one is dropped.
#include "check.h"

static uint32_t rank;

static void play(void) {
  warpring_group *group, *shrunk;
  warpring_survivors survivors;
  OK(warpring_group_join("group", rank, 4, PATIENCE, &group));
  FAILS(warpring_group_survivors(group, &survivors), WARPRING_INVALID, "was joined");
  FAILS(warpring_group_shrink(group, &rank, 1, &shrunk), WARPRING_INVALID, "not another rank");
  FAILS(warpring_group_shrink(group, NULL, 1, &shrunk), WARPRING_INVALID, "`stalled`");
  CHECK(warpring_last_error_rank() == -1);
  OK(warpring_barrier(group, NULL));
  if (rank == 0) raise(SIGKILL);
  FAILS(warpring_barrier(group, NULL), WARPRING_PEER_DIED, "rank 0 died");
  CHECK(warpring_last_error_rank() == 0);

  const uint32_t stalled = 2;
  if (rank == stalled) {
    FAILS(warpring_group_shrink(group, NULL, 0, &shrunk), WARPRING_CLOSED, "dropped rank 2");
    CHECK(shrunk == NULL);
    return;
  }
  OK(warpring_group_shrink(group, &stalled, rank == 3, &shrunk));
  warpring_group_free(group);
  OK(warpring_group_survivors(shrunk, &survivors));
  CHECK(survivors.size == 2 && survivors.old_ranks[0] == 1 && survivors.old_ranks[survivors.rank] == rank);
  CHECK(survivors.last_completed == 1);
  OK(warpring_all_reduce(shrunk, &rank, &rank, 1, WARPRING_U32, WARPRING_SUM, 0, NULL));
  CHECK(rank == 4);
  warpring_group_free(shrunk);
}

int main(void) {
  pid_t ranks[4];
  for (rank = 0; rank < 4; rank++) ranks[rank] = spawn(play);
  for (rank = 0; rank < 4; rank++) CHECK(join(ranks[rank]) == (rank ? 0 : -SIGKILL));
}
