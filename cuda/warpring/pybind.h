// Lets a pybind11 function, such as one of a PyTorch extension, take a Python end's `config` as a `RingConfig`.
#pragma once
#include <pybind11/pybind11.h>

#include <cstring>

#include "../warpring.cuh"

namespace pybind11::detail {

template <>
struct type_caster<warpring::RingConfig> {
  PYBIND11_TYPE_CASTER(warpring::RingConfig, const_name("warpring.RingConfig"));

  bool load(handle given, bool) {
    if (!PyObject_CheckBuffer(given.ptr())) return false;
    const buffer_info config = reinterpret_borrow<buffer>(given).request();
    if (config.size != 1 || config.itemsize != sizeof value) return false;
    std::memcpy(&value, config.ptr, sizeof value);
    if (value.layout_version == warpring::LAYOUT_VERSION) return true;
    throw value_error("this extension was built with the header of a warpring that has another layout; rebuild it");
  }
};

}  // namespace pybind11::detail
