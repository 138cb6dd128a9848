// The passes over a range of rows, for any model.
#pragma once

#include "early_updates.h"
#include "ffm.h"
#include "fm.h"
#include "lr.h"
#include "row.h"
#include "update.h"

template <typename Formula>
class Passes final : public Worker {
 public:
  Passes(const Model& model, const Rows& rows)
      : model_(model), rows_(rows), reader_(model, rows), formula_(model) {}

  [[gnu::flatten]] void score(Range range, const Scores& scores) override {
    for (int64_t r = range.begin; r < range.end; ++r) {
      reader_.prefetch_after(r);
      prefetch_after(r);
      const Row row = reader_.read(r);
      scores.linear[r] = linear_term(model_.w, row);
      scores.interaction[r] = formula_.template interaction<false>(row, [] {});
    }
  }

  // Each row goes forward and then straight back, while its vectors are still in the cache.
  [[gnu::flatten]] void accumulate(const Update& update, Range batch, Range range,
                                   const Scores& scores, Gradients& gradients,
                                   Timeline& timeline) override {
    using Early = std::conditional_t<Formula::kUpdatesEarly, EarlyUpdates, NoEarlyUpdates>;
    Early early(model_, update, reader_, batch, range, timeline);
    gradients.clear();
    Gradients::Writer writer = gradients.open();
    const auto meanwhile = [&] { early.prefetch_some(writer); };
    const float bias = *model_.bias;
    double bias_gradient = 0;
    for (int64_t r = range.begin; r < range.end; ++r) {
      reader_.prefetch_after(r);
      if (!Formula::kUpdatesEarly) prefetch_after(r, writer.entry_of);
      const Row row = reader_.read(r);
      scores.linear[r] = linear_term(model_.w, row);
      scores.interaction[r] = formula_.template interaction<true>(row, meanwhile);
      const float logit = scores.logits[r] = bias + scores.linear[r] + scores.interaction[r];
      const float slope = rows_.weights[r] * (1 / (1 + std::exp(-logit)) - rows_.labels[r]);
      bias_gradient += slope;
      formula_.add_gradients(row, slope, rows_.weights[r], writer, meanwhile);
      early.finish_row(writer);
    }
    gradients.close(writer);
    gradients.publish(bias_gradient);
  }

  void finish(const Update& update, std::vector<Gradients>& gradients, int share) override {
    update_share(model_, update, gradients, share);
  }

 private:
  // Starts on the weights of a row that comes soon, and on its entries if there are any.
  // For LR the processor gets there as early by itself.
  void prefetch_after(int64_t r, const int32_t* entry_of = nullptr) {
    if (model_.width == 0 || r + 2 >= rows_.count) return;
    for (const int64_t id : reader_.read(r + 2)) {
      if (entry_of) __builtin_prefetch(entry_of + id);
      __builtin_prefetch(model_.w + id);
      __builtin_prefetch(model_.v + id * model_.width);
      __builtin_prefetch(model_.v + (id + 1) * model_.width - 1);
    }
  }

  const Model model_;
  const Rows rows_;
  RowReader reader_;
  Formula formula_;
};

template <typename Formula>
std::unique_ptr<Worker> make_passes(const Model& model, const Rows& rows) {
  return std::unique_ptr<Worker>(new Passes<Formula>(model, rows));
}

// Takes the largest tile that K allows.
template <int kTile = kLanes / 4>
std::unique_ptr<Worker> make_ffm_passes(const Model& model, const Rows& rows) {
  if constexpr (kTile > 1) {
    if (model.width / model.fields() != kLanes / kTile)
      return make_ffm_passes<kTile / 2>(model, rows);
  }
  return make_passes<Ffm<kTile>>(model, rows);
}

inline std::unique_ptr<Worker> make_worker(const Model& model, const Rows& rows) {
  if (model.kind == Kind::kLr) return make_passes<Lr>(model, rows);
  if (model.kind == Kind::kFfm) return make_ffm_passes(model, rows);
  return model.width <= kLanes ? make_passes<Fm<1>>(model, rows) : make_passes<Fm<0>>(model, rows);
}
