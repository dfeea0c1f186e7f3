// What the hardware and driver allow between two processes on GPU 0, with no library in the way.
//   floor spin     streams|procs fenced|sys|gpu|packet ROUNDS   kernel to kernel
//   floor cpu      sys|packet ROUNDS                            a CPU process to a resident kernel
//   floor launches procs ROUNDS                                 a kernel for each send and receive; use MPS
//   floor stream   spin|park KIB ROUNDS                         the same with a checked payload
//   floor hostwait ROUNDS                                       the CPU polls, and then launches
//   floor ring     streams|procs sys|gpu LANES SLOT_KIB SLOTS   1 GiB through a ring
//   floor copy                                                  plain copies, and the cost of a launch
// With `streams`, both sides are in one process. Every spin on the GPU gives up after 10 s.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "floor/bulk.cuh"
#include "floor/launched.cuh"
#include "floor/resident.cuh"

int main(int argc, char** argv) {
  std::vector<std::string> a(argv + 1, argv + argc);
  if (a.empty()) return puts("see the top of floor.cu for usage"), 2;
  for (auto& word : a) printf("%s ", word.c_str());
  printf(": ");
  fflush(stdout);
  int memory = memfd_create("floor", MFD_ALLOW_SEALING);
  CK(ftruncate(memory, sizeof(Shared)));
  CK(fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL));
  shared = (Shared*)mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
  bool procs = a[0] != "copy" && a.at(1) != "streams";
  int side = procs && fork() == 0, last = atoi(a.back().c_str());
  alarm(40);
  if (a[0] == "spin") spin(side, procs, a.at(2), last);
  if (a[0] == "launches") launches(side, last);
  if (a[0] == "stream") stream(side, a.at(1) == "park", stoul(a.at(2)) << 10, last);
  if (a[0] == "hostwait") hostwait(side, last);
  if (a[0] == "cpu") cpu(side, a.at(1), last);
  if (a[0] == "ring") ring(side, procs, a.at(2), stoi(a.at(3)), stoi(a.at(4)), last);
  if (a[0] == "copy") copy();
  fflush(stdout);
  if (procs) {
    barrier();
    if (side == 0) wait(nullptr);
  }
}
