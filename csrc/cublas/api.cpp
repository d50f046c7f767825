#include "cublas/api.h"

#include <map>
#include <mutex>

namespace torchconv {

const char* cublas_library() {
#ifdef _WIN32
  const char *newer = "cublasLt64_13.dll", *older = "cublasLt64_12.dll";
#else
  const char *newer = "libcublasLt.so.13", *older = "libcublasLt.so.12";
#endif
  try {
    find_symbol(newer, "cublasLtCreate");
    return newer;
  } catch (const LibraryError&) {
    return older;
  }
}

void check_cublas(const char* function, cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw LibraryError(std::string(function) + ": " + CUBLAS_FUNCTION(cublasLtGetStatusName)(status));
}

cublasLtHandle_t cublas_handle(int device) {
  static std::mutex mutex;
  // The handles are never destroyed: at exit, the driver may have shut down first.
  static std::map<int, cublasLtHandle_t> handles;
  std::lock_guard<std::mutex> lock(mutex);
  cublasLtHandle_t& handle = handles[device];
  if (!handle) CUBLAS_CALL(cublasLtCreate, &handle);
  return handle;
}

}  // namespace torchconv
