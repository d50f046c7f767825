// Checked calls into cuDNN, and its handles.
#pragma once

#include <cudnn.h>

#include <cstdint>

#include "cuda/driver.h"
#include "library.h"

#define CUDNN_FUNCTION(function) TORCHCONV_FUNCTION(::torchconv::cudnn_library(), function)
#define CUDNN_CALL(function, ...) \
  ::torchconv::check_cudnn(CUDNN_FUNCTION(function)(__VA_ARGS__))

namespace torchconv {

// The name of the library whose major version the headers describe.
const char* cudnn_library();

// Throws a LibraryError with the status's name and cuDNN's last-error text.
void check_cudnn(cudnnStatus_t status);

// Selects a device for a scope, and gives this thread's handle for it, set to `stream`.
//
// Each thread keeps its own, as cuDNN recommends. A handle has inner streams that stay part of a
// graph until its capture ends, so one that passed between threads could carry work into it.
class Handle {
 public:
  Handle(int device, uintptr_t stream);

  operator cudnnHandle_t() const { return handle_; }

 private:
  DeviceGuard guard_;
  cudnnHandle_t handle_;
};

// A handle for building plans, which launches nothing and may go on during a capture.
class PlanningHandle : private RelaxedCapture, public Handle {
 public:
  // The stream that the handle last had may since have been destroyed, or be capturing.
  explicit PlanningHandle(int device) : Handle(device, 0) {}
};

}  // namespace torchconv
