#include "cuda/driver.h"

#include <map>
#include <mutex>

namespace torchconv {
namespace {

CUcontext primary_context(int device) {
  static std::mutex mutex;
  static std::map<int, CUcontext> contexts;
  std::lock_guard<std::mutex> lock(mutex);
  CUcontext& context = contexts[device];
  if (!context) DRIVER_CALL(cuDevicePrimaryCtxRetain, &context, device);
  return context;
}

}  // namespace

void check_driver(const char* function, CUresult status) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  DRIVER_FUNCTION(cuGetErrorString)(status, &text);
  throw LibraryError(std::string(function) + ": " + (text ? text : "unknown CUDA error"));
}

DeviceGuard::DeviceGuard(int device) {
  CUcontext current = nullptr;
  DRIVER_CALL(cuCtxGetCurrent, &current);
  if (current) {
    CUdevice current_device;
    DRIVER_CALL(cuCtxGetDevice, &current_device);
    if (current_device == device) return;
  }
  DRIVER_CALL(cuCtxSetCurrent, primary_context(device));
  restore_ = current;
}

DeviceGuard::~DeviceGuard() {
  if (restore_) DRIVER_FUNCTION(cuCtxSetCurrent)(restore_);
}

bool is_capturing(uintptr_t stream) {
  if (!stream) return false;  // The default stream cannot be captured.
  CUstreamCaptureStatus status;
  DRIVER_CALL(cuStreamIsCapturing, reinterpret_cast<CUstream>(stream), &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

// A failure is passed over, since this also runs in destructors after the driver has shut down.
RelaxedCapture::RelaxedCapture()
    : exchanged_(DRIVER_FUNCTION(cuThreadExchangeStreamCaptureMode)(&mode_) == CUDA_SUCCESS) {}

RelaxedCapture::~RelaxedCapture() {
  if (exchanged_) DRIVER_FUNCTION(cuThreadExchangeStreamCaptureMode)(&mode_);
}

}  // namespace torchconv
