// Stands in for the CUDA driver and a failed kernel, on the words of cuda/kernels/common/hold.cuh.
#include <stdint.h>
#include <unistd.h>

typedef struct {
  volatile uint64_t told, caught_up, held;
} HoldWords;

void fail(HoldWords* words) { words->held = (words->told + 1) << 32; }

int is_held(HoldWords* words) { return words->held >> 32 == words->told + 1; }

void synchronize(HoldWords* words, int sleeps) {
  while (is_held(words))
    if (sleeps) usleep(1000);
}
