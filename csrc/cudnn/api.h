// Checked calls into cuDNN, and its handles.
#pragma once

#include <cudnn.h>

#include <cstdint>

#include "cuda/driver.h"
#include "library.h"

#define CUDNN_FUNCTION(function) TORCHCONV_FUNCTION(::torchconv::kCudnnLibrary, function)
#define CUDNN_CALL(function, ...) \
  ::torchconv::check_cudnn(CUDNN_FUNCTION(function)(__VA_ARGS__))

namespace torchconv {

// Throws a LibraryError with the status's name and cuDNN's last-error text.
void check_cudnn(cudnnStatus_t status);

// Selects a device and borrows one of its handles for a scope. A handle may serve one thread at a
// time, and creating one is slow, so idle ones wait in a pool until the process ends.
class Handle {
 public:
  explicit Handle(int device);
  ~Handle();
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;

  void set_stream(uintptr_t stream);
  operator cudnnHandle_t() const { return handle_; }

 private:
  DeviceGuard guard_;
  int device_;
  cudnnHandle_t handle_ = nullptr;
};

}  // namespace torchconv
