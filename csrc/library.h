// Looks functions up in libraries that torch has already loaded.
//
// The extension links to neither torch, CUDA nor cuDNN. It therefore loads under any torch, and
// it cannot pick up a second cuDNN from the system's folders.
#pragma once

#include <stdexcept>
#include <string>

#ifdef _WIN32
#define NOMINMAX
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace torchconv {

#ifdef _WIN32
constexpr const char* kDriverLibrary = "nvcuda.dll";
#else
constexpr const char* kDriverLibrary = "libcuda.so.1";
#endif

// A library answered with an error, or lacks the function. Python sees `_C.LibraryError`.
struct LibraryError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void* find_symbol(const char* library, const char* name) {
#ifdef _WIN32
  HMODULE module = GetModuleHandleA(library);
  void* symbol = module ? reinterpret_cast<void*>(GetProcAddress(module, name)) : nullptr;
#else
  void* module = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  void* symbol = module ? dlsym(module, name) : nullptr;
#endif
  if (!module) throw LibraryError(std::string("torch has not loaded ") + library);
  if (!symbol) throw LibraryError(std::string(library) + " has no " + name);
  return symbol;
}

}  // namespace torchconv

// A pointer to `function`, typed by its header and looked up on first use.
#define TORCHCONV_FUNCTION(library, function)                                               \
  ([] {                                                                                     \
    static const auto pointer =                                                             \
        reinterpret_cast<decltype(&function)>(::torchconv::find_symbol(library, #function)); \
    return pointer;                                                                         \
  }())
