// The passes over a range of rows, for any model.
#pragma once

#include "adagrad.h"
#include "ffm.h"
#include "fm.h"
#include "lr.h"
#include "row.h"

template <typename Formula>
class Passes final : public Worker {
 public:
  explicit Passes(const Model& model) : model_(model), reader_(model), formula_(model) {}

  [[gnu::flatten]] void score(const Rows& rows, Range range, const Scores& scores) override {
    for (int64_t r = range.begin; r < range.end; ++r) {
      const Row row = reader_.read(rows, r);
      scores.linear[r] = linear_term(model_.w, row);
      scores.interaction[r] = formula_.interaction(row);
    }
  }

  // Each row goes forward and then straight back, while its vectors are still in the cache.
  [[gnu::flatten]] void accumulate(const Rows& rows, Range range, const Scores& scores,
                                   Gradients& gradients) override {
    gradients.clear();
    Gradients::Writer writer = gradients.open();
    const float bias = *model_.bias;
    double bias_gradient = 0;
    for (int64_t r = range.begin; r < range.end; ++r) {
      const Row row = reader_.read(rows, r);
      const float linear = scores.linear[r] = linear_term(model_.w, row);
      const float interaction = scores.interaction[r] = formula_.interaction(row);
      const float logit = scores.logits[r] = bias + linear + interaction;
      const float slope = rows.weights[r] * (1 / (1 + std::exp(-logit)) - rows.labels[r]);
      formula_.add_gradients(row, slope, rows.weights[r], writer);
      bias_gradient += slope;
    }
    gradients.close(writer);
    gradients.publish(bias_gradient);
  }

  void update(const Adagrad& adagrad, std::vector<Gradients>& gradients, int share) override {
    update_share(model_, adagrad, gradients, share);
  }

 private:
  const Model model_;
  RowReader reader_;
  Formula formula_;
};

template <typename Formula>
std::unique_ptr<Worker> make_passes(const Model& model) {
  return std::unique_ptr<Worker>(new Passes<Formula>(model));
}

// Takes the largest tile that K allows.
template <int kTile = kLanes / 4>
std::unique_ptr<Worker> make_ffm_passes(const Model& model) {
  if constexpr (kTile > 1) {
    if (model.width / model.fields() != kLanes / kTile) return make_ffm_passes<kTile / 2>(model);
  }
  return make_passes<Ffm<kTile>>(model);
}

inline std::unique_ptr<Worker> make_worker(const Model& model) {
  if (model.kind == Kind::kLr) return make_passes<Lr>(model);
  if (model.kind == Kind::kFfm) return make_ffm_passes(model);
  return model.width <= kLanes ? make_passes<Fm<1>>(model) : make_passes<Fm<0>>(model);
}
