// What the test programs share. Include it first.
#ifndef CHECK_H
#define CHECK_H

#ifndef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L
#endif
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "warpring.h"

#define PATIENCE 30.0
#define MOMENT 0.02

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == WARPRING_OK)
// The call gives `status`, and the error's text holds `words`.
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(warpring_last_error(), words) != NULL)

static inline void check(int holds, const char* what, const char* file, int line) {
  if (holds) return;
  fprintf(stderr, "%s:%d: not true: %s\nlast error: %s\n", file, line, what, warpring_last_error());
  _exit(1);
}

// Runs `peer` in another process, which a hang cannot keep alive.
static inline pid_t spawn(void (*peer)(void)) {
  const pid_t child = fork();
  CHECK(child >= 0);
  if (child > 0) return child;
  alarm(120);
  peer();
  _exit(0);
}

// The child's exit code, or minus the signal that killed it.
static inline int join(pid_t child) {
  int how;
  CHECK(waitpid(child, &how, 0) == child);
  return WIFEXITED(how) ? WEXITSTATUS(how) : -WTERMSIG(how);
}

#endif
