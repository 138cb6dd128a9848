#include "engine.h"

#include <algorithm>
#include <memory>

#include "memory.h"

namespace ctr {
namespace {

// The least work that pays for one more thread, in cache lines of the model read per phase.
constexpr int64_t kLinesPerShare = 8192;

// Depends on the inputs alone, so the same inputs are always summed in the same order.
int count_shares(const Machine& machine, const Model& model, const Rows& rows, int64_t phase_rows) {
  const int64_t sample = std::min<int64_t>(rows.count, 64);
  const int64_t active = std::count_if(rows.values, rows.values + sample * model.slots,
                                       [](float value) { return value != 0; });
  const int64_t lines_per_slot = 1 + round_up(model.width, kLineFloats) / kLineFloats;
  const int64_t lines = active * phase_rows / sample * lines_per_slot;
  return std::clamp<int64_t>(lines / kLinesPerShare, 1, machine.threads);
}

std::vector<std::unique_ptr<Worker>> make_workers(const Machine& machine, const Model& model,
                                                  int shares) {
  std::vector<std::unique_ptr<Worker>> workers(shares);
  for (auto& worker : workers) worker = machine.make_worker(model);
  return workers;
}

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) found.push_back({"avx512", make_avx512_worker});
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      found.push_back({"avx2", make_avx2_worker});
    }
#endif
    found.push_back({"portable", make_portable_worker});
    return found;
  }();
  return sets;
}

int64_t find_bad_id(const int32_t* ids, int64_t count, int64_t limit) {
  // The sign bit of `id | (last - id)` marks a bad id; with no early exit, the loop vectorises.
  const uint32_t last = std::min<int64_t>(limit - 1, INT32_MAX);
  const auto signs = [last](uint32_t id) { return id | (last - id); };
  uint32_t all = 0;
  for (int64_t i = 0; i < count; ++i) all |= signs(ids[i]);
  if (all >> 31 == 0) return -1;
  return std::find_if(ids, ids + count, [&](int32_t id) { return signs(id) >> 31; }) - ids;
}

void score(const Machine& machine, const Model& model, const Rows& rows, const Scores& scores) {
  if (rows.count == 0) return;
  const int shares = count_shares(machine, model, rows, rows.count);
  const auto workers = make_workers(machine, model, shares);
  run_phases(1, shares, machine.spawn, [&](int64_t, int share) {
    workers[share]->score(rows, Range{0, rows.count}.part(share, shares), scores);
  });
}

void Trainer::train(const Machine& machine, const Model& model, const Adagrad& adagrad,
                    const Rows& rows, int64_t batch_size, const Scores& scores) {
  if (rows.count == 0) return;
  batch_size = std::min(batch_size, rows.count);
  const int shares = count_shares(machine, model, rows, batch_size);
  const auto workers = make_workers(machine, model, shares);
  reserve(model, batch_size, shares);
  if (model.w != w_when_moved_) {
    for (float* table : {model.w, adagrad.w_accumulator}) {
      move_to_huge_pages(table, model.ids * sizeof(float));
    }
    for (float* table : {model.v, adagrad.v_accumulator}) {
      move_to_huge_pages(table, model.ids * model.width * sizeof(float));
    }
    w_when_moved_ = model.w;
  }

  // A step is two phases: gradients by rows, then the update by ids.
  const int64_t steps = (rows.count + batch_size - 1) / batch_size;
  run_phases(2 * steps, shares, machine.spawn, [&](int64_t phase, int share) {
    if (phase % 2 == 0) {
      const int64_t begin = phase / 2 * batch_size;
      const Range batch{begin, std::min(begin + batch_size, rows.count)};
      workers[share]->accumulate(adagrad, rows, batch, batch.part(share, shares), scores,
                                 gradients_[share], timelines_[share]);
    } else {
      workers[share]->update(adagrad, gradients_, share);
    }
  });
}

void Trainer::reserve(const Model& model, int64_t batch_size, int shares) {
  // After merging, one share may hold every id of the mini-batch.
  const int64_t capacity = std::min(model.ids, batch_size * model.slots);
  const size_t count = shares;
  const bool same_shape = model.ids == ids_ && model.width == width_ && count == gradients_.size();
  if (same_shape && capacity <= capacity_) return;

  gradients_.clear();
  timelines_.clear();
  capacity_ = 0;  // until every allocation has succeeded
  for (int share = 0; share < shares; ++share) {
    gradients_.emplace_back(model.ids, model.width, capacity);
    timelines_.emplace_back(model.ids, capacity);
  }
  ids_ = model.ids;
  width_ = model.width;
  capacity_ = capacity;
}

}  // namespace ctr
