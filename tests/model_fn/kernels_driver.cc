// Drives the kernels without TensorFlow, for the sanitizers: see docs/kernels.md.
// Every array has its exact size, so that a step past the end is caught.
#include <cstdio>
#include <random>
#include <thread>
#include <vector>

#include "engine.h"

namespace {

using Floats = std::vector<float>;

struct Case {
  ctr::Kind kind;
  int k;
  std::vector<int32_t> slot_fields;
  int64_t ids;
  int64_t batch_size;
};

// Scores and trains from a fixed start, and returns all that was written.
std::vector<Floats> run(const Case& c, const ctr::Machine& machine, ctr::Trainer& trainer) {
  std::mt19937 random;
  const auto uniform = [&](int64_t count, float low, float high) {
    Floats floats(count);
    for (float& x : floats) x = std::uniform_real_distribution<float>(low, high)(random);
    return floats;
  };
  const int slots = c.slot_fields.size();
  const int64_t count = 2 * c.batch_size + 1;
  const int64_t width = c.k * (c.kind == ctr::Kind::kFfm ? c.slot_fields.back() + 1 : 1);

  std::vector<int32_t> ids(count * slots);
  for (int32_t& id : ids) id = random() % c.ids;
  ids.back() = c.ids - 1;
  Floats values = uniform(count * slots, -0.5f, 0.5f);
  for (int64_t i = 0; i < c.batch_size * slots; ++i) values[i] *= random() % 4 != 0;  // padding
  Floats labels = uniform(count, 0, 1), weights = uniform(count, 0, 2);
  Floats bias{0}, w = uniform(c.ids, -0.1f, 0.1f), v = uniform(c.ids * width, -0.1f, 0.1f);
  Floats bias_accumulator{1}, w_accumulator(w.size(), 1), v_accumulator(v.size(), 1);
  Floats penalties = uniform(2 * c.ids, 0, 0.01f);
  Floats linear(count), interaction(count), logits(count);

  const ctr::Rows rows{count, ids.data(), values.data(), slots, false, nullptr, nullptr, labels.data(), weights.data()};
  const ctr::Model model{c.kind,   slots,   c.slot_fields.data(), c.ids, width, bias.data(),
                         w.data(), v.data()};
  const ctr::Adagrad adagrad{bias_accumulator.data(),
                             w_accumulator.data(),
                             v_accumulator.data(),
                             penalties.data(),
                             0.1f,
                             0.1f};
  const ctr::Scores scores{linear.data(), interaction.data(), logits.data()};
  trainer.train(machine, model, adagrad, rows, c.batch_size, scores);
  ctr::score(machine, model, rows, scores);
  return {bias, w, v, linear, interaction, logits};
}

}  // namespace

int main() {
  using ctr::Kind;
  const std::vector<int32_t> fields{0, 1, 1, 1, 2, 4, 4, 5, 6, 7, 8, 9, 10, 10, 10, 10, 10};
  std::vector<Case> cases{{Kind::kLr, 0, fields, 5000, 2500}, {Kind::kFfm, 4, {0}, 1, 1}};
  for (const int k : {1, 3, 4, 8, 16, 21}) {
    cases.push_back({Kind::kFm, k, fields, 5000, 1200});
    cases.push_back({Kind::kFfm, k, fields, 3000, 600});
    cases.push_back({Kind::kFfm, k, {0, 1, 2}, 100000 / k, 2});  // every id new
    cases.push_back({Kind::kFfm, k, fields, 5, 600});            // every id shared
  }

  std::vector<std::thread> threads;
  const ctr::Spawn spawn = [&](auto work) { threads.emplace_back(std::move(work)); };
  const ctr::Spawn never = [](auto) {};
  ctr::Trainer trainer;  // one for all, to reuse and resize its scratch memory
  int failures = 0;
  for (const ctr::InstructionSet& set : ctr::instruction_sets()) {
    for (const Case& c : cases) {
      for (const int shares : {1, 3}) {
        const auto together = run(c, {set.make_worker, shares, spawn}, trainer);
        const auto alone = run(c, {set.make_worker, shares, never}, trainer);
        failures += together != alone;
        for (std::thread& thread : threads) thread.join();
        threads.clear();
      }
    }
    std::printf("%s: done\n", set.name.c_str());
  }
  std::printf("%d results depended on which threads ran\n", failures);
  return failures != 0;
}
