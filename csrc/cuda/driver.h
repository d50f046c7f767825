// Checked calls into the CUDA driver, and the guard that selects a device.
#pragma once

#include <cuda.h>

#include "library.h"

#define DRIVER_FUNCTION(function) TORCHCONV_FUNCTION(::torchconv::kDriverLibrary, function)
#define DRIVER_CALL(function, ...) \
  ::torchconv::check_driver(#function, DRIVER_FUNCTION(function)(__VA_ARGS__))

namespace torchconv {

void check_driver(const char* function, CUresult status);

// Makes `device` current for a scope. A thread that has only ever been served by torch's caching
// allocator has no context at all; it keeps the one it is given here.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  CUcontext restore_ = nullptr;
};

}  // namespace torchconv
