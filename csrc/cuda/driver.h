// Checked calls into the CUDA driver, and the guard that selects a device.
#pragma once

#include <cuda.h>

#include <cstdint>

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

// Whether what is launched on `stream` goes into a CUDA graph.
bool is_capturing(uintptr_t stream);

// Lets this thread allocate and load code for a scope, which would otherwise invalidate a CUDA
// graph that any thread is capturing. It is for setting up, which no graph needs to replay.
class RelaxedCapture {
 public:
  RelaxedCapture();
  ~RelaxedCapture();
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool exchanged_;
};

}  // namespace torchconv
