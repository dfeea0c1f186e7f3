// Every collective between three processes, on the CPU.
#include "check.h"

static uint32_t rank;

// Ranks 2 and 0, in that order.
static void split_and_abort(warpring_group* group) {
  warpring_group* part;
  warpring_group_handle* handle;
  warpring_survivors place;
  OK(warpring_group_split(group, rank == 1 ? WARPRING_NO_COLOR : 5, -(int64_t)rank, &part));
  CHECK((part == NULL) == (rank == 1));
  if (part == NULL) return;
  OK(warpring_group_survivors(part, &place));
  CHECK(place.size == 2 && place.old_ranks[0] == 2 && place.old_ranks[place.rank] == rank);
  OK(warpring_group_get_handle(part, &handle));
  OK(warpring_group_check(handle));
  if (rank == 0) OK(warpring_group_abort(handle));
  FAILS(warpring_barrier(part, NULL), WARPRING_PEER_DIED, "rank 1 (global rank 0) failed");
  warpring_group_free(part);
  FAILS(warpring_group_check(handle), WARPRING_PEER_DIED, "rank 1 (global rank 0) failed");
  FAILS(warpring_group_abort(NULL), WARPRING_INVALID, "`handle`");
  warpring_group_handle_free(handle);
}

static void play(void) {
  warpring_group* group;
  OK(warpring_group_join("group", rank, 3, PATIENCE, &group));
  const float own = rank + 1, parts[3] = {own, 10 * own, 100 * own}, tens[3] = {1, 10, 100};
  float one = own, three[3] = {0};

  OK(warpring_all_reduce(group, &one, &one, 1, WARPRING_F32, WARPRING_PRE_MUL_SUM, 0.5, NULL));
  CHECK(one == 3);
  OK(warpring_reduce(group, rank == 1 ? &one : NULL, &own, 1, WARPRING_F32, WARPRING_PRODUCT, 0, 1, NULL));
  CHECK(one == (rank == 1 ? 6 : 3));
  OK(warpring_broadcast(group, &one, 1, WARPRING_F32, 1, NULL));
  CHECK(one == 6);
  OK(warpring_reduce_scatter(group, &one, parts, 1, WARPRING_F32, WARPRING_MAX, 0, NULL));
  CHECK(one == 3 * tens[rank]);
  three[rank] = own;
  OK(warpring_all_gather(group, three, three + rank, 1, WARPRING_F32, NULL));
  CHECK(three[0] == 1 && three[1] == 2 && three[2] == 3);
  OK(warpring_gather(group, rank == 2 ? three : NULL, parts + 1, 1, WARPRING_F32, 2, NULL));
  OK(warpring_scatter(group, &one, rank == 2 ? three : NULL, 1, WARPRING_F32, 2, NULL));
  CHECK(one == 10 * own);
  const size_t ones[3] = {1, 1, 1};
  OK(warpring_all_to_all(group, three, ones, parts, ones, WARPRING_F32, NULL));
  CHECK(three[0] == tens[rank] && three[2] == 3 * tens[rank]);
  OK(warpring_group_send(group, &rank, sizeof rank, (rank + 1) % 3, NULL));
  uint32_t previous;
  OK(warpring_group_recv(group, &previous, sizeof previous, (rank + 2) % 3, NULL));
  CHECK(previous == (rank + 2) % 3);

  // The sums are 6 and 12, so the rows become {7, 1} and {-2, 14}, whose mean squares are 25 and 100.
  float x[4] = {own, own, own, 2 * own}, residual[4] = {1, -5, -8, 2};
  const float weight[2] = {5, 10}, normed[4] = {7, 2, -1, 14};
  OK(warpring_all_reduce_rms_norm(group, x, x, residual, weight, 2, 2, WARPRING_F32, 0, NULL));
  CHECK(residual[0] == 7 && residual[1] == 1 && residual[2] == -2 && residual[3] == 14);
  for (int at = 0; at < 4; at++) CHECK(fabsf(x[at] - normed[at]) < 1e-5);
  OK(warpring_all_reduce_rms_norm(group, NULL, NULL, NULL, weight, 0, 2, WARPRING_F32, 0, NULL));
  FAILS(warpring_all_reduce_rms_norm(group, x, x, NULL, weight, 2, 2, WARPRING_F32, 0, NULL), WARPRING_INVALID,
        "`residual`");
  FAILS(warpring_all_reduce_rms_norm(group, x + 1, x, residual, weight, 1, 2, WARPRING_F32, 0, NULL), WARPRING_INVALID,
        "the input and the output overlap");
  FAILS(warpring_all_reduce_rms_norm(group, x, x, residual, weight, 2, 2, WARPRING_UNTYPED, 0, NULL), WARPRING_INVALID,
        "dtype");
  FAILS(warpring_all_reduce_rms_norm(group, x, x, residual, weight, SIZE_MAX, 2, WARPRING_F32, 0, NULL),
        WARPRING_INVALID, "bytes long");

  uint32_t source = 9;
  for (uint32_t tag = 1; tag <= 3; tag++) OK(warpring_group_send_tagged(group, &tag, sizeof tag, (rank + 1) % 3, tag));
  OK(warpring_group_recv_tagged(group, &previous, sizeof previous, WARPRING_ANY_RANK, 3, &source));
  CHECK(previous == 3 && source == (rank + 2) % 3);
  FAILS(warpring_group_recv_tagged(group, &previous, 1, source, 2, NULL), WARPRING_MISMATCH, "4 bytes with tag 2");
  OK(warpring_group_recv_tagged(group, &previous, sizeof previous, source, 1, NULL));
  CHECK(previous == 1);
  uint32_t own_back = 9;
  warpring_transfer ring[] = {{&previous, 1, WARPRING_U32, source, false},
                              {&own_back, 1, WARPRING_U32, rank, false},
                              {&rank, 1, WARPRING_U32, (rank + 1) % 3, true},
                              {&rank, 1, WARPRING_U32, rank, true}};
  OK(warpring_group_send_recv(group, ring, 4, NULL));
  CHECK(previous == source && own_back == rank);
  ring[1].data = &previous;
  FAILS(warpring_group_send_recv(group, ring, 4, NULL), WARPRING_INVALID, "overlaps");
  FAILS(warpring_group_send_recv(group, NULL, 1, NULL), WARPRING_INVALID, "`transfers`");
  FAILS(warpring_group_send_tagged(group, &rank, sizeof rank, 3, 0), WARPRING_INVALID, "no rank 3");
  FAILS(warpring_group_recv_tagged(group, NULL, 4, 0, 0, NULL), WARPRING_INVALID, "`buffer`");

  FAILS(warpring_all_reduce(group, NULL, &own, 1, WARPRING_F32, WARPRING_SUM, 0, NULL), WARPRING_INVALID, "`output`");
  FAILS(warpring_all_reduce(group, &one, &own, 1, WARPRING_F32, 99, 0, NULL), WARPRING_INVALID, "not an operation");
  FAILS(warpring_all_reduce(group, &one, &own, 1, WARPRING_F32, WARPRING_PRE_MUL_SUM_BY, 0, NULL), WARPRING_INVALID,
        "no factor");
  OK(warpring_group_set_factor(group, &own, WARPRING_F32));
  FAILS(warpring_all_reduce(group, &one, &own, 1, WARPRING_F32, WARPRING_PRE_MUL_SUM_BY, 0, NULL), WARPRING_INVALID,
        "on a GPU");
  FAILS(warpring_all_reduce(group, &one, &own, 4, WARPRING_UNTYPED, WARPRING_SUM, 0, NULL), WARPRING_INVALID, "dtype");
  FAILS(warpring_all_reduce(group, three, three + 1, 2, WARPRING_F32, WARPRING_SUM, 0, NULL), WARPRING_INVALID,
        "overlap");
  FAILS(warpring_all_gather(group, three, &own, SIZE_MAX / 2, WARPRING_F32, NULL), WARPRING_INVALID, "bytes long");
  FAILS(warpring_all_to_all(group, three, NULL, parts, ones, WARPRING_F32, NULL), WARPRING_INVALID, "output_counts");
  OK(warpring_group_set_timeout(group, PATIENCE));
  OK(warpring_barrier(group, NULL));
  OK(warpring_group_synchronize(group));

  OK(warpring_broadcast_into(group, &one, rank == 1 ? &own : NULL, 1, WARPRING_F32, 1, NULL));
  CHECK(one == 2);
  split_and_abort(group);

  FAILS(warpring_broadcast(group, &one, 1, WARPRING_F32, rank == 2, NULL), WARPRING_MISMATCH, "rank 2 called");
  warpring_group_free(group);
}

int main(void) {
  pid_t ranks[3];
  for (rank = 0; rank < 3; rank++) ranks[rank] = spawn(play);
  for (rank = 0; rank < 3; rank++) CHECK(join(ranks[rank]) == 0);
}
