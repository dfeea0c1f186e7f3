// warpring.h links from C++, and agrees with warpring.cuh.
#include "check.h"
#include "warpring.cuh"

using warpring::DType;

static_assert(sizeof(warpring::RingConfig) == WARPRING_CONFIG_BYTES && warpring::MAX_DIMS == WARPRING_MAX_DIMS);
static_assert(int(DType::F64) == WARPRING_F64 && int(DType::Bool) == WARPRING_BOOL);
// These two have no `size` field, so they can never change.
static_assert(sizeof(warpring_header) == 160 && sizeof(warpring_event) == 32);

int main() {
  warpring::RingConfig config;
  FAILS(warpring_producer_config(nullptr, &config, sizeof config), WARPRING_INVALID, "`producer` is NULL");
}
