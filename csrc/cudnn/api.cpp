#include "cudnn/api.h"

#include <map>
#include <mutex>
#include <vector>

namespace torchconv {
namespace {

struct Pool {
  std::mutex mutex;
  std::map<int, std::vector<cudnnHandle_t>> idle;
};

// Never destroyed: at exit, the driver may have shut down first.
Pool& pool() {
  static Pool* instance = new Pool;
  return *instance;
}

}  // namespace

void check_cudnn(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  char detail[1024] = "";
  CUDNN_FUNCTION(cudnnGetLastErrorString)(detail, sizeof detail);
  std::string message = CUDNN_FUNCTION(cudnnGetErrorString)(status);
  throw LibraryError(detail[0] ? message + ": " + detail : message);
}

Handle::Handle(int device) : guard_(device), device_(device) {
  {
    std::lock_guard<std::mutex> lock(pool().mutex);
    auto& idle = pool().idle[device];
    if (!idle.empty()) {
      handle_ = idle.back();
      idle.pop_back();
      return;
    }
  }
  CUDNN_CALL(cudnnCreate, &handle_);
}

Handle::~Handle() {
  std::lock_guard<std::mutex> lock(pool().mutex);
  pool().idle[device_].push_back(handle_);
}

void Handle::set_stream(uintptr_t stream) {
  CUDNN_CALL(cudnnSetStream, handle_, reinterpret_cast<cudaStream_t>(stream));
}

}  // namespace torchconv
