#include "cudnn/graph.h"

#include <algorithm>

#include "cudnn/operations.h"

namespace torchconv {
namespace {

// More than any cuDNN has of notes or knobs; the headers' counts may be older than the library's.
constexpr int64_t kMostNotes = 64, kMostKnobs = 96;

Descriptor describe_engine(const Descriptor& graph, int64_t index) {
  return Descriptor(CUDNN_BACKEND_ENGINE_DESCRIPTOR)
      .set(CUDNN_ATTR_ENGINE_OPERATION_GRAPH, graph)
      .set(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, index)
      .finalize();
}

EngineConfig read_config(const Descriptor& config) {
  auto engine = config.get_parts(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1);
  EngineConfig result{engine.at(0).get<int64_t>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX), {}};
  for (const Descriptor& knob : config.get_parts(
           CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR, kMostKnobs)) {
    result.second[knob.get<cudnnBackendKnobType_t>(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE)] =
        knob.get<int64_t>(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE);
  }
  return result;
}

template <typename Note>
bool contains(const std::vector<Note>& notes, Note note) {
  return std::find(notes.begin(), notes.end(), note) != notes.end();
}

}  // namespace

Graph::Graph(const Convolution& convolution, const Epilogue& epilogue)
    : convolution_(convolution), epilogue_(epilogue) {}

Descriptor Graph::describe(cudnnHandle_t handle) const {
  return Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
      .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, handle)
      .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, describe_operations(convolution_, epilogue_))
      .finalize();
}

int64_t Graph::engine_count() const {
  PlanningHandle handle(convolution_.device);
  return describe(handle).get<int64_t>(CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT);
}

Notes Graph::notes(int64_t index) const {
  PlanningHandle handle(convolution_.device);
  Descriptor engine = describe_engine(describe(handle), index);
  auto numerical =
      engine.get_all<cudnnBackendNumericalNote_t>(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, kMostNotes);
  auto behavior =
      engine.get_all<cudnnBackendBehaviorNote_t>(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, kMostNotes);
  return {contains(numerical, CUDNN_NUMERICAL_NOTE_TENSOR_CORE),
          contains(numerical, CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS),
          contains(numerical, CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION),
          contains(numerical, CUDNN_NUMERICAL_NOTE_FFT),
          contains(numerical, CUDNN_NUMERICAL_NOTE_WINOGRAD) ||
              contains(numerical, CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_4x4) ||
              contains(numerical, CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_6x6) ||
              contains(numerical, CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_13x13),
          contains(numerical, CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC),
          contains(behavior, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION)};
}

std::vector<EngineConfig> Graph::suggest(cudnnBackendHeurMode_t mode) const {
  PlanningHandle handle(convolution_.device);
  Descriptor heuristic = Descriptor(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
                             .set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, describe(handle))
                             .set(CUDNN_ATTR_ENGINEHEUR_MODE, mode)
                             .finalize();
  std::vector<EngineConfig> configs;
  for (const Descriptor& config :
       heuristic.get_parts(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR)) {
    configs.push_back(read_config(config));
  }
  return configs;
}

GraphPlan::GraphPlan(const Graph& graph, const EngineConfig& config)
    : device_(graph.convolution_.device), epilogue_(graph.epilogue_) {
  PlanningHandle handle(device_);
  std::vector<Descriptor> knobs;
  for (auto [type, value] : config.second) {
    knobs.push_back(Descriptor(CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR)
                        .set(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, cudnnBackendKnobType_t(type))
                        .set(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, value)
                        .finalize());
  }
  Descriptor engine_config(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
  engine_config.set(CUDNN_ATTR_ENGINECFG_ENGINE,
                    describe_engine(graph.describe(handle), config.first));
  if (!knobs.empty()) engine_config.set(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, knobs);
  plan_.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, cudnnHandle_t(handle))
      .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engine_config.finalize())
      .finalize();
  workspace_bytes_ = plan_.get<int64_t>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE);
}

// Python may drop a plan during a capture, and one that was compiled at run time unloads its code.
GraphPlan::~GraphPlan() {
  RelaxedCapture relaxed;
  Descriptor dropped = std::move(plan_);
}

void GraphPlan::run(uintptr_t stream, const Buffers& buffers) {
  int64_t uids[kFirstVirtual] = {kFirst, kSecond, kResult};
  void* pointers[kFirstVirtual] = {buffers.first, buffers.second, buffers.result};
  size_t count = 3;
  auto add = [&](Uid uid, void* pointer) { uids[count] = uid, pointers[count++] = pointer; };
  if (epilogue_.bias) add(kBias, buffers.bias);
  if (epilogue_.residual) add(kResidual, buffers.residual);
  if (const auto& scaling = epilogue_.scaling) {
    if (scaling->scale) add(kScale, buffers.scale);
    if (scaling->residual_scale) add(kResidualScale, buffers.residual_scale);
    if (scaling->out_scale) add(kOutScale, buffers.out_scale);
  }
  Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, uids, count)
      .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, pointers, count)
      .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, buffers.workspace)
      .finalize();

  std::lock_guard<std::mutex> lock(running_);
  Handle handle(device_, stream);
  CUDNN_CALL(cudnnBackendExecute, handle, plan_.raw(), pack.raw());
}

}  // namespace torchconv
