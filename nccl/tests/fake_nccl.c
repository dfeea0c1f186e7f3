// Enough of NCCL for a machine with no GPU. It prints the calls that reach it.
#include <stdio.h>
#include <stdlib.h>

typedef struct {
  char bytes[128];
} Id;
typedef struct {
  int size, rank, polls_left;
} Comm;

#ifndef VERSION
#define VERSION 29901
#endif

int ncclGetVersion(int* version) { return *version = VERSION, 0; }
const char* ncclGetErrorString(int) { return "a fake error"; }
const char* ncclGetLastError(Comm*) { return "the fake's last error"; }
int ncclGroupStart(void) { return puts("start"), 0; }
int ncclGroupEnd(void) { return puts("end"), 0; }
int ncclCommCount(Comm* comm, int* size) { return *size = comm->size, 0; }
int ncclCommUserRank(Comm* comm, int* rank) { return *rank = comm->rank, 0; }
int ncclCommCuDevice(Comm*, int* gpu) { return *gpu = 99, 0; }
int ncclCommDestroy(Comm* comm) { return printf("destroy %d\n", comm->rank), free(comm), 0; }
int ncclCommAbort(Comm* comm) { return printf("abort %d\n", comm->rank), free(comm), 0; }
int ncclFromTheFuture(void) { return 42; }

int ncclCommGetAsyncError(Comm* comm, int* state) {
  *state = comm->polls_left ? 7 : 0;
  comm->polls_left -= comm->polls_left > 0;
  return 0;
}

int ncclCommInitRank(Comm** made, int size, Id, int rank) {
  if (rank >= size) return *made = NULL, 4;
  *made = malloc(sizeof(Comm));
  **made = (Comm){size, rank, 0};
  return 0;
}

// It does not block. Its configuration is its size and then a number of polls, which is negative for one that never
// ends.
int ncclCommInitRankConfig(Comm** made, int size, Id id, int rank, long* config) {
  ncclCommInitRank(made, size, id, rank);
  (*made)->polls_left = config[1];
  return 7;
}

int ncclCommInitAll(Comm** made, int size, const int*) {
  for (int rank = 0; rank < size; rank++) ncclCommInitRank(made + rank, size, (Id){{0}}, rank);
  return 0;
}

int ncclBroadcast(void* from, void* to, size_t count, int type, int root, Comm* comm, void* stream) {
  printf("broadcast %p %p %zu %d %d %d %p\n", from, to, count, type, root, comm->rank, stream);
  return root < comm->size ? 0 : 4;
}

// Through the loader, as NCCL calls some of its own.
int ncclAllReduce(void* from, void* to, size_t count, int type, int op, Comm* comm, void* stream) {
  printf("all-reduce %d as ", op);
  return ncclBroadcast(from, to, count, type, 0, comm, stream);
}
