// Launches that overlap the kernel before them.
#pragma once
#include "../../warpring.cuh"

namespace warpring::detail {

// On sm_90 and later the loader uncomments these lines. A kernel may then be launched while the one
// before it still runs, and waits here until that one is done. With `overlaps`, the next may be too.
WARPRING_FN void follow_last_kernel(bool overlaps = true) {
  asm volatile("// sm_90: griddepcontrol.wait;" ::: "memory");
  if (overlaps) asm volatile("// sm_90: griddepcontrol.launch_dependents;");
}

}  // namespace warpring::detail
