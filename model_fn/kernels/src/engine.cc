#include "engine.h"

#include <algorithm>
#include <memory>

#include "memory.h"

namespace ctr {
namespace {

// The least work that pays for one more thread, in cache lines of the model read per phase.
constexpr int64_t kLinesPerShare = 8192;

// Estimates the entries of a mean row, padding aside.
double entries_a_row(const Rows& rows) {
  if (rows.starts) return static_cast<double>(rows.start(rows.count)) / rows.count;
  const int64_t sample = rows.same_values ? 1 : std::min<int64_t>(rows.count, 64);
  const double padding = std::count(rows.values, rows.values + rows.start(sample), 0.0f);
  return rows.length - padding / sample;
}

// Depends on the inputs alone, so the same inputs are always summed in the same order.
int count_shares(const Machine& machine, const Model& model, const Rows& rows, int64_t phase_rows) {
  const int64_t lines_per_entry = 1 + round_up(model.width, kLineFloats) / kLineFloats;
  const int64_t lines = entries_a_row(rows) * phase_rows * lines_per_entry;
  return std::clamp<int64_t>(lines / kLinesPerShare, 1, machine.threads);
}

int64_t most_entries_a_batch(const Rows& rows, int64_t batch_size) {
  int64_t most = 0;
  for (int64_t begin = 0; begin < rows.count; begin += batch_size) {
    most = std::max(most, rows.start(std::min(begin + batch_size, rows.count)) - rows.start(begin));
  }
  return most;
}

std::vector<std::unique_ptr<Worker>> make_workers(const Machine& machine, const Model& model,
                                                  const Rows& rows, int shares) {
  std::vector<std::unique_ptr<Worker>> workers(shares);
  for (auto& worker : workers) worker = machine.make_worker(model, rows);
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

void score(const Machine& machine, const Model& model, const Rows& rows, const Scores& scores) {
  if (rows.count == 0) return;
  const int shares = count_shares(machine, model, rows, rows.count);
  const auto workers = make_workers(machine, model, rows, shares);
  run_phases(1, shares, machine.spawn, [&](int64_t, int share) {
    workers[share]->score(Range{0, rows.count}.part(share, shares), scores);
  });
}

void Trainer::train(const Machine& machine, const Model& model, const Update& update,
                    const Rows& rows, int64_t batch_size, const Scores& scores) {
  if (model.w != w_when_moved_) {
    for (float* table : {model.w, update.w}) move_to_huge_pages(table, model.ids * sizeof(float));
    for (float* table : {model.v, update.v}) {
      move_to_huge_pages(table, model.ids * model.width * sizeof(float));
    }
    w_when_moved_ = model.w;
  }
  run_steps(machine, model, update, rows, std::min(batch_size, rows.count), scores);
}

void Trainer::report_gradients(const Machine& machine, const Model& model, const Update& update,
                               const Rows& rows, const Scores& scores) {
  *update.bias = 0;
  std::fill_n(update.w, model.ids, 0);
  std::fill_n(update.v, model.ids * model.width, 0);
  run_steps(machine, model, update, rows, rows.count, scores);
}

void Trainer::run_steps(const Machine& machine, const Model& model, const Update& update,
                        const Rows& rows, int64_t batch_size, const Scores& scores) {
  if (rows.count == 0) return;
  const int shares = count_shares(machine, model, rows, batch_size);
  const auto workers = make_workers(machine, model, rows, shares);
  reserve(model, most_entries_a_batch(rows, batch_size), shares);

  // A step is two phases: gradients by rows, then the update by ids.
  const int64_t steps = (rows.count + batch_size - 1) / batch_size;
  run_phases(2 * steps, shares, machine.spawn, [&](int64_t phase, int share) {
    if (phase % 2 == 0) {
      const int64_t begin = phase / 2 * batch_size;
      const Range batch{begin, std::min(begin + batch_size, rows.count)};
      workers[share]->accumulate(update, batch, batch.part(share, shares), scores,
                                 gradients_[share], timelines_[share]);
    } else {
      workers[share]->finish(update, gradients_, share);
    }
  });
}

void Trainer::reserve(const Model& model, int64_t entries, int shares) {
  // After merging, one share may hold every id of the mini-batch.
  const int64_t needed = std::min(model.ids, entries);
  const bool same_shape = model.width == width_ && static_cast<size_t>(shares) == gradients_.size();
  if (same_shape && model.ids <= ids_ && needed <= capacity_) return;

  gradients_.clear();
  timelines_.clear();
  capacity_ = 0;  // until every allocation has succeeded
  // With room to spare, since batches vary, and memory that is never touched costs nothing.
  const int64_t ids = model.ids + model.ids / 4, capacity = needed + needed / 4;
  for (int share = 0; share < shares; ++share) {
    gradients_.emplace_back(ids, model.width, capacity);
    timelines_.emplace_back(ids, capacity);
  }
  ids_ = ids;
  width_ = model.width;
  capacity_ = capacity;
}

}  // namespace ctr
