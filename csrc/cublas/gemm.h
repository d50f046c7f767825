// One matrix product through cuBLASLt. Its arithmetic is stated here, so that none of PyTorch's
// process-wide matmul flags bears on it.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <type_traits>

#include "buffers.h"
#include "cublas/api.h"

namespace torchconv {

// A batch of packed matrices. With a batch stride of 0, all share one.
struct Matrix {
  int64_t rows, columns;
  bool row_major;
  int64_t batch_stride;
  cudaDataType_t type;
};

// result = relu(left * right + bias + residual). The result and the residual are column-major, and
// the bias has one value for each row.
struct Gemm {
  int device;
  int batch;
  Matrix left, right, result;
  bool tf32;
  std::optional<bool> tensor_cores;  // required, forbidden or allowed
  bool bias, residual, relu;
  bool swapped;  // `left` is a call's second operand, and `right` its first
};

class GemmPlan {
 public:
  static constexpr int kMostSuggestions = 8;

  // Takes the `rank`th of cuBLAS's suggestions. All sum in float32 or better, in a fixed order.
  GemmPlan(const Gemm& gemm, int rank, uint64_t workspace_limit);

  size_t workspace_bytes() const { return suggestion_.workspaceSize; }
  bool tensor_cores() const;

  // Every address is a multiple of 16, and the workspace's of 256.
  void run(uintptr_t stream, const Buffers& buffers);

 private:
  template <typename Pointer>
  using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, cublasStatus_t (*)(Pointer)>;

  Owned<cublasLtMatrixLayout_t> describe(const Matrix& matrix) const;
  Owned<cublasLtMatmulDesc_t> describe_operation() const;
  cublasLtMatmulHeuristicResult_t suggest(int rank, uint64_t workspace_limit) const;

  Gemm gemm_;
  Owned<cublasLtMatrixLayout_t> left_, right_, result_;
  Owned<cublasLtMatmulDesc_t> operation_;
  cublasLtHandle_t handle_;
  cublasLtMatmulHeuristicResult_t suggestion_;
  std::mutex mutex_;  // The operation holds the bias's address.
};

}  // namespace torchconv
