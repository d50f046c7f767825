// The engines of cuDNN's graph API, and plans built from an engine and its knobs.
#pragma once

#include <map>
#include <mutex>

#include "cudnn/convolution.h"
#include "cudnn/descriptor.h"

namespace torchconv {

// An engine's global index, and a value for each cudnnBackendKnobType_t that is set.
using EngineConfig = std::pair<int64_t, std::map<int, int64_t>>;

// What cuDNN states about an engine.
struct Notes {
  bool tensor_cores, down_converts, reduced_precision_reduction, fft, winograd, nondeterministic,
      compiles;
};

class Graph {
 public:
  Graph(const Convolution& convolution, const Epilogue& epilogue);

  int64_t engine_count() const;
  Notes notes(int64_t engine) const;
  // Likeliest first.
  std::vector<EngineConfig> suggest(cudnnBackendHeurMode_t mode) const;

 private:
  friend class GraphPlan;
  // A descriptor may not be shared between threads, so each use describes the graph afresh.
  Descriptor describe(cudnnHandle_t handle) const;

  Convolution convolution_;
  Epilogue epilogue_;
};

class GraphPlan {
 public:
  // Throws if cuDNN refuses the configuration.
  GraphPlan(const Graph& graph, const EngineConfig& config);
  ~GraphPlan();

  size_t workspace_bytes() const { return workspace_bytes_; }
  void run(uintptr_t stream, const Buffers& buffers);

 private:
  int device_;
  Epilogue epilogue_;
  Descriptor plan_{CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR};
  size_t workspace_bytes_;
  // Not every engine's plan may be executed from two threads at once.
  std::mutex running_;
};

}  // namespace torchconv
