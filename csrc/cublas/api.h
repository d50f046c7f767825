// Checked calls into the cuBLASLt that torch loaded, and its handles.
#pragma once

// cuBLAS's header includes CUDA's 16-bit arithmetic, which would need the CCCL headers as well,
// and only ever points to those types.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
struct __half;
struct __nv_bfloat16;
#include <cublasLt.h>

#include "cuda/driver.h"
#include "library.h"

#define CUBLAS_FUNCTION(function) TORCHCONV_FUNCTION(::torchconv::cublas_library(), function)
#define CUBLAS_CALL(function, ...) \
  ::torchconv::check_cublas(#function, CUBLAS_FUNCTION(function)(__VA_ARGS__))

namespace torchconv {

// Names, once, the library that every function comes from: that of torch's CUDA version. Another
// package may load the other one too. What we call is the same in 12 and 13.
void use_cublas(int major);
const char* cublas_library();

void check_cublas(const char* function, cublasStatus_t status);

// The handle of `device`, which must be current. All threads may use it at once.
cublasLtHandle_t cublas_handle(int device);

}  // namespace torchconv
