#include "cudnn/api.h"

#include <map>
#include <mutex>
#include <vector>

namespace torchconv {
namespace {

// The handles of threads that have ended. Creating one is slow.
struct Pool {
  std::mutex mutex;
  std::map<int, std::vector<cudnnHandle_t>> idle;
};

// Never destroyed: at exit, the driver may have shut down first.
Pool& pool() {
  static Pool* instance = new Pool;
  return *instance;
}

class ThreadHandles {
 public:
  ~ThreadHandles() {
    std::lock_guard<std::mutex> lock(pool().mutex);
    for (auto [device, handle] : handles_) pool().idle[device].push_back(handle);
  }

  // `device` is current.
  cudnnHandle_t get(int device) {
    auto found = handles_.find(device);
    if (found != handles_.end()) return found->second;
    // The lock also covers creation, as cuDNN wants its first handle made before any other.
    std::lock_guard<std::mutex> lock(pool().mutex);
    auto& idle = pool().idle[device];
    cudnnHandle_t handle;
    if (idle.empty()) {
      RelaxedCapture relaxed;
      CUDNN_CALL(cudnnCreate, &handle);
    } else {
      handle = idle.back();
      idle.pop_back();
    }
    return handles_[device] = handle;
  }

 private:
  std::map<int, cudnnHandle_t> handles_;
};

}  // namespace

const char* cudnn_library() {
#ifdef _WIN32
  static const std::string name = "cudnn64_" + std::to_string(CUDNN_MAJOR) + ".dll";
#else
  static const std::string name = "libcudnn.so." + std::to_string(CUDNN_MAJOR);
#endif
  return name.c_str();
}

void check_cudnn(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  char detail[1024] = "";
  CUDNN_FUNCTION(cudnnGetLastErrorString)(detail, sizeof detail);
  std::string message = CUDNN_FUNCTION(cudnnGetErrorString)(status);
  throw LibraryError(detail[0] ? message + ": " + detail : message);
}

Handle::Handle(int device, uintptr_t stream) : guard_(device) {
  thread_local ThreadHandles handles;
  handle_ = handles.get(device);
  CUDNN_CALL(cudnnSetStream, handle_, reinterpret_cast<cudaStream_t>(stream));
}

}  // namespace torchconv
