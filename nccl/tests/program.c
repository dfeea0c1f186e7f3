// An NCCL program for the fake. Its first argument says what it does.
#include <assert.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef struct {
  char bytes[128];
} Id;
typedef void* Comm;

int ncclGetVersion(int*), ncclGroupStart(void), ncclGroupEnd(void), ncclFromTheFuture(void);
int ncclCommInitRank(Comm*, int, Id, int), ncclCommInitRankConfig(Comm*, int, Id, int, long*);
int ncclCommInitAll(Comm*, int, const int*), ncclCommGetAsyncError(Comm, int*);
int ncclCommDestroy(Comm), ncclCommAbort(Comm);
int ncclAllReduce(long, long, size_t, int, int, Comm, long), ncclBroadcast(long, long, size_t, int, int, Comm, long);
const char* ncclGetLastError(Comm);

static void use(Comm* comms, int count) {
  ncclGroupStart();
  for (int at = 0; at < count; at++) assert(ncclAllReduce(0x100, 0x200, 5, 7, 2, comms[at], 0x30) == 0);
  assert(ncclGroupEnd() == 0);
  assert(ncclBroadcast(0x100, 0x200, 5, 7, 99, comms[0], 0) == 4);
  puts(ncclGetLastError(NULL));
  for (int at = 0; at < count; at++) assert(ncclCommDestroy(comms[at]) == 0);
}

int main(int, char** words) {
  const char* what = words[1];
  Comm comms[9];
  Id id = {"id"};
  int state = 7;
  setbuf(stdout, NULL);
  if (!strcmp(what, "version")) {
    ncclGetVersion(&state), printf("%d %d\n", state, ncclFromTheFuture());
  } else if (!strcmp(what, "open")) {
    void* library = dlopen(words[2], RTLD_NOW);
    assert(dlsym(library, "ncclAllReduce") == (void*)ncclAllReduce && dlsym(library, "ncclFromTheFuture"));
  } else if (!strcmp(what, "grouped")) {
    ncclGroupStart(), ncclCommInitRank(comms, 2, id, 0), ncclCommInitRank(comms + 1, 2, id, 1), ncclGroupEnd();
    use(comms, 2);
  } else if (!strcmp(what, "all") || !strcmp(what, "nine")) {
    const int size = *what == 'a' ? 2 : 9;
    ncclCommInitAll(comms, size, NULL), use(comms, size);
  } else if (!strcmp(what, "apart")) {
    assert(ncclCommInitRank(comms, 2, id, 2) == 4 && !comms[0]);
    ncclCommInitRank(comms, 2, id, 0), use(comms, 1);
  } else if (!strcmp(what, "unblocked")) {
    assert(ncclCommInitRankConfig(comms, 1, id, 0, (long[]){16, 5}) == 7);
    while (state == 7) ncclCommGetAsyncError(comms[0], &state);
    assert(state == 0);
    use(comms, 1);
  } else if (!strcmp(what, "aborted")) {
    assert(ncclCommInitRankConfig(comms, 2, id, 0, (long[]){16, -1}) == 7);
    assert(ncclCommGetAsyncError(comms[0], &state) == 0 && state == 7 && ncclCommAbort(comms[0]) == 0);
  } else if (!strcmp(what, "forks")) {
    ncclCommInitRank(comms, 1, id, 0), use(comms, 1);
    if (fork() == 0) return 0;
    _exit(0);
  }
  return 0;
}
