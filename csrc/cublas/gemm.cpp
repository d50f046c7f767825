#include "cublas/gemm.h"

#include <algorithm>
#include <array>
#include <utility>

namespace torchconv {
namespace {

constexpr uint32_t kAlignment = 16;

template <typename Value>
void set(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t name, Value value) {
  CUBLAS_CALL(cublasLtMatrixLayoutSetAttribute, layout, name, &value, sizeof value);
}

template <typename Value>
void set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name, Value value) {
  CUBLAS_CALL(cublasLtMatmulDescSetAttribute, operation, name, &value, sizeof value);
}

template <typename Value>
void set(cublasLtMatmulPreference_t wish, cublasLtMatmulPreferenceAttributes_t name, Value value) {
  CUBLAS_CALL(cublasLtMatmulPreferenceSetAttribute, wish, name, &value, sizeof value);
}

void* at(uintptr_t address) { return reinterpret_cast<void*>(address); }

bool uses_tensor_cores(const cublasLtMatmulAlgo_t& algorithm) {
  uint64_t flags = 0;
  size_t written = 0;
  CUBLAS_CALL(cublasLtMatmulAlgoCapGetAttribute, &algorithm, CUBLASLT_ALGO_CAP_NUMERICAL_IMPL_FLAGS,
              &flags, sizeof flags, &written);
  return flags & CUBLASLT_NUMERICAL_IMPL_FLAGS_TENSOR_OP_MASK;
}

// In cuBLAS 13.1, Hopper's algorithm 66 gives each part of a split sum floor(terms / splits) terms,
// rounded up to whole steps of 64. Where that rounds nothing, the remainder is never added. Other
// GPUs number their algorithms differently, so any algorithm gets fewer parts than such a split
// has. Returns whether it changed the algorithm.
bool mend_split(cublasLtMatmulAlgo_t& algorithm, int64_t terms) {
  int32_t suggested = 0;
  size_t written = 0;
  CUBLAS_CALL(cublasLtMatmulAlgoConfigGetAttribute, &algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM,
              &suggested, sizeof suggested, &written);
  int32_t splits = suggested;
  while (splits > 1 && terms / splits % 64 == 0 && terms % splits != 0) --splits;
  if (splits == suggested) return false;
  CUBLAS_CALL(cublasLtMatmulAlgoConfigSetAttribute, &algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM,
              &splits, sizeof splits);
  return true;
}

}  // namespace

GemmPlan::GemmPlan(const Gemm& gemm, int rank, uint64_t workspace_limit)
    : gemm_(gemm),
      left_(describe(gemm.left)),
      right_(describe(gemm.right)),
      result_(describe(gemm.result)),
      operation_(describe_operation()) {
  if (gemm.result.row_major) throw std::invalid_argument("the result must be column-major");
  DeviceGuard guard(gemm.device);
  RelaxedCapture relaxed;
  handle_ = cublas_handle(gemm.device);
  suggestion_ = suggest(rank, workspace_limit);
}

bool GemmPlan::tensor_cores() const { return uses_tensor_cores(suggestion_.algo); }

// A row-major matrix is described as its transpose, which the operation turns back.
GemmPlan::Owned<cublasLtMatrixLayout_t> GemmPlan::describe(const Matrix& matrix) const {
  int64_t rows = matrix.row_major ? matrix.columns : matrix.rows;
  int64_t columns = matrix.row_major ? matrix.rows : matrix.columns;
  cublasLtMatrixLayout_t layout;
  CUBLAS_CALL(cublasLtMatrixLayoutCreate, &layout, matrix.type, rows, columns, rows);
  Owned<cublasLtMatrixLayout_t> owned(layout, CUBLAS_FUNCTION(cublasLtMatrixLayoutDestroy));
  if (gemm_.batch > 1) {
    set<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, gemm_.batch);
    set<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  }
  return owned;
}

GemmPlan::Owned<cublasLtMatmulDesc_t> GemmPlan::describe_operation() const {
  bool wide = gemm_.left.type == CUDA_R_64F;
  auto narrow = gemm_.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  cublasLtMatmulDesc_t operation;
  CUBLAS_CALL(cublasLtMatmulDescCreate, &operation, wide ? CUBLAS_COMPUTE_64F : narrow,
              wide ? CUDA_R_64F : CUDA_R_32F);
  Owned<cublasLtMatmulDesc_t> owned(operation, CUBLAS_FUNCTION(cublasLtMatmulDescDestroy));
  auto turn = [](const Matrix& matrix) { return matrix.row_major ? CUBLAS_OP_T : CUBLAS_OP_N; };
  set<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSA, turn(gemm_.left));
  set<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSB, turn(gemm_.right));
  uint32_t epilogue =
      (gemm_.bias ? CUBLASLT_EPILOGUE_BIAS : 0) | (gemm_.relu ? CUBLASLT_EPILOGUE_RELU : 0);
  if (epilogue) set<uint32_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
  // The heuristic reads the bias's alignment off its address.
  if (gemm_.bias) set<void*>(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, at(kAlignment));
  return owned;
}

cublasLtMatmulHeuristicResult_t GemmPlan::suggest(int rank, uint64_t workspace_limit) const {
  cublasLtMatmulPreference_t wish;
  CUBLAS_CALL(cublasLtMatmulPreferenceCreate, &wish);
  Owned<cublasLtMatmulPreference_t> owned(wish, CUBLAS_FUNCTION(cublasLtMatmulPreferenceDestroy));
  set<uint64_t>(wish, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_limit);
  // The other schemes round partial sums to the result's type.
  set<uint32_t>(wish, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  for (auto name :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    set<uint32_t>(wish, name, kAlignment);
  }
  if (gemm_.tensor_cores == false) {
    set<uint64_t>(wish, CUBLASLT_MATMUL_PREF_IMPL_MASK,
                  ~CUBLASLT_NUMERICAL_IMPL_FLAGS_TENSOR_OP_MASK);
  }

  std::array<cublasLtMatmulHeuristicResult_t, kMostSuggestions> found;
  int count = 0;
  CUBLAS_CALL(cublasLtMatmulAlgoGetHeuristic, handle_, operation_.get(), left_.get(), right_.get(),
              result_.get(), result_.get(), wish, kMostSuggestions, found.data(), &count);
  for (int i = 0; i < count; ++i) {
    if (found[i].state != CUBLAS_STATUS_SUCCESS) continue;
    if (mend_split(found[i].algo, gemm_.left.columns)) {
      cublasLtMatmulHeuristicResult_t checked{};
      cublasStatus_t status = CUBLAS_FUNCTION(cublasLtMatmulAlgoCheck)(
          handle_, operation_.get(), left_.get(), right_.get(), result_.get(), result_.get(),
          &found[i].algo, &checked);
      if (status != CUBLAS_STATUS_SUCCESS || checked.workspaceSize > workspace_limit) continue;
      found[i].workspaceSize = std::max(found[i].workspaceSize, checked.workspaceSize);
    }
    if (gemm_.tensor_cores && *gemm_.tensor_cores != uses_tensor_cores(found[i].algo)) continue;
    if (rank-- == 0) return found[i];
  }
  throw LibraryError("it has no further kernel for this product and arithmetic");
}

void GemmPlan::run(uintptr_t stream, const Buffers& buffers) {
  void *left = buffers.first, *right = buffers.second, *result = buffers.result;
  if (gemm_.swapped) std::swap(left, right);
  const double wide[] = {1, gemm_.residual ? 1.0 : 0.0};
  const float narrow[] = {1, gemm_.residual ? 1.0f : 0.0f};
  auto scale = [&](int i) -> const void* {
    if (gemm_.left.type == CUDA_R_64F) return &wide[i];
    return &narrow[i];
  };
  DeviceGuard guard(gemm_.device);
  std::lock_guard<std::mutex> lock(mutex_);
  if (gemm_.bias) set<void*>(operation_.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, buffers.bias);
  CUBLAS_CALL(cublasLtMatmul, handle_, operation_.get(), scale(0), left, left_.get(), right,
              right_.get(), scale(1), gemm_.residual ? buffers.residual : result, result_.get(),
              result, result_.get(), &suggestion_.algo, buffers.workspace, workspace_bytes(),
              reinterpret_cast<cudaStream_t>(stream));
}

}  // namespace torchconv
