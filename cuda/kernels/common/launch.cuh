// Launches that overlap the kernel before them.
#pragma once
#include "../../warpring.cuh"

namespace warpring::detail {

// On sm_90 and later a kernel may be launched while the one before it still runs,
// and waits here until that one is done. With `overlaps`, the next may be too.
WARPRING_FN void follow_last_kernel(bool overlaps = true) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (overlaps) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace warpring::detail
