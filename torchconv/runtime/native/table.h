// What Python has taught about each call, by its key.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "casts.h"

namespace torchconv {

struct Shortcut;

struct Derivative {
  const Shortcut* backward;
  // Python's own words for it, which is all that a node keeps, so that it outlives any entry.
  c10::IValue description;
  Slots saved;  // among the program's inputs and then its outputs
};

struct Entry {
  Program program;
  std::vector<Cast> casts;  // one for each input
  at::ScalarType dtype;     // what they cast to
  std::optional<Derivative> derivative;
  std::optional<Program> then;  // runs on the outputs, with PyTorch's own derivatives
};

class Table {
 public:
  static Table& get() {
    static Table* table = new Table;  // Never destroyed: that could outlast Python and CUDA.
    return *table;
  }

  // While any `record` is open, every call goes through Python.
  std::atomic<bool> paused{false};

  std::shared_ptr<const Entry> find(const Key& key) {
    if (paused || !key.valid()) return nullptr;
    std::lock_guard lock(mutex_);
    auto found = rows_.find(key.bytes());
    return found == rows_.end() ? nullptr : found->second.entry;
  }

  // Counts a call that Python is serving. The 2nd, 4th, 8th and so on are due to be taught.
  bool is_due(const Key& key) {
    if (paused || !key.valid()) return false;
    Rows::node_type oldest;
    std::lock_guard lock(mutex_);
    auto [place, is_new] = rows_.try_emplace(key.bytes());
    if (is_new) order_.push_back(&place->first);
    if (order_.size() > kCapacity) {
      oldest = rows_.extract(rows_.find(*order_.front()));
      order_.pop_front();
    }
    uint64_t calls = ++place->second.calls;
    return !place->second.entry && calls > 1 && !(calls & (calls - 1));
  }

  // Makes a key due again in 8 calls, however many it has had.
  void postpone(const std::string& key) {
    std::lock_guard lock(mutex_);
    if (auto found = rows_.find(key); found != rows_.end()) found->second.calls = 8;
  }

  // Does nothing if the table was cleared since the key was due.
  void set(const std::string& key, std::shared_ptr<const Entry> entry) {
    std::lock_guard lock(mutex_);
    if (auto found = rows_.find(key); found != rows_.end()) found->second.entry.swap(entry);
  }

  void clear() {
    Rows dropped;
    std::lock_guard lock(mutex_);
    dropped.swap(rows_);
    order_.clear();
  }

 private:
  static constexpr size_t kCapacity = 4096;

  struct Row {
    std::shared_ptr<const Entry> entry;
    uint64_t calls = 0;
  };
  using Rows = std::unordered_map<std::string, Row>;

  std::mutex mutex_;  // No entry is destroyed under it, as that may wait for the GIL.
  Rows rows_;
  std::deque<const std::string*> order_;
};

}  // namespace torchconv
