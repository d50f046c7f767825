#include "cublas/api.h"

#include <map>
#include <mutex>

namespace torchconv {

namespace {

std::string library_name;

}  // namespace

void use_cublas(int major) {
  static std::once_flag once;
  std::call_once(once, [major] {
#ifdef _WIN32
    library_name = "cublasLt64_" + std::to_string(major) + ".dll";
#else
    library_name = "libcublasLt.so." + std::to_string(major);
#endif
  });
}

const char* cublas_library() {
  if (library_name.empty()) throw std::logic_error("use_cublas has not been called");
  return library_name.c_str();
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
