#include "compute/reference.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "base/units.h"
#include "compute/arithmetic.h"
#include "compute/packed_bf16.h"

namespace millrace {
namespace {

using namespace arithmetic;
using Floats = std::vector<float>;

// The sum of left[i] * right[i * right_stride] in a product's order. Each chain has a scale, if there are any.
float product_sum(const float* left, const float* right, size_t count, size_t right_stride = 1,
                  const std::byte* scales = nullptr) {
  float total = 0;
  for (size_t first = 0; first < count; first += kChainTerms) {
    float chain = 0;
    for (size_t term = first; term < std::min(count, first + kChainTerms); ++term)
      chain = std::fma(left[term], right[term * right_stride], chain);
    const float scale = scales != nullptr ? mxfp4_scale(std::to_integer<uint32_t>(scales[first / kChainTerms])) : 1;
    total = std::fma(chain, scale, total);
  }
  return total;
}

// The sum of left[i] * right[i] in the order of a sum over one row.
float row_sum(const float* left, const float* right, size_t count) {
  std::array<float, kSumLanes> lanes{};
  for (size_t term = 0; term < count; ++term)
    lanes[term % kSumLanes] = std::fma(left[term], right[term], lanes[term % kSumLanes]);
  for (size_t half = kSumLanes / 2; half > 0; half /= 2) {
    for (size_t lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

// The matrix's values, row after row, without the scales of MXFP4 and int8.
Floats values_of(Matrix weights) {
  constexpr std::array<float, 8> kMxfp4Magnitudes = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
  Floats values(weights.rows * weights.columns);
  std::vector<std::byte> unpacked;
  if (weights.format == WeightFormat::kPackedBf16) {
    unpacked.resize(2 * values.size());
    unpack_bf16(weights, unpacked);
    weights = {WeightFormat::kBf16, weights.rows, weights.columns, unpacked.data()};
  }
  const auto byte_at = [&](size_t offset) { return std::to_integer<uint32_t>(weights.values[offset]); };
  for (size_t index = 0; index < values.size(); ++index) {
    if (weights.format == WeightFormat::kF32) {
      std::memcpy(&values[index], weights.values + 4 * index, 4);
    } else if (weights.format == WeightFormat::kBf16) {
      values[index] = float_of(byte_at(2 * index) << 16 | byte_at(2 * index + 1) << 24);
    } else if (weights.format == WeightFormat::kInt8) {
      values[index] = static_cast<int8_t>(byte_at(index));
    } else {
      const uint32_t code = byte_at(index / 2) >> (index % 2 * 4) & 15;
      values[index] = code < 8 ? kMxfp4Magnitudes[code] : -kMxfp4Magnitudes[code - 8];
    }
  }
  return values;
}

// One head of one sequence. Its state is the matrix [key][value], then the last inputs of q, of k and of v.
void advance_kda_head(const KdaWeights& weights, size_t head, const float* input, float* state, float* output) {
  const size_t width = weights.head_width;
  const size_t kept_rows = weights.conv_taps - 1;
  const size_t first = head * width;
  std::array<Floats, 3> mixed;
  for (size_t part = 0; part < 3; ++part) {
    float* kept = state + (width + part * kept_rows) * width;
    for (size_t channel = 0; channel < width; ++channel) {
      const size_t column = part * weights.width() + first + channel;
      float sum = 0;
      for (size_t tap = 0; tap <= kept_rows; ++tap) {
        const float value = tap < kept_rows ? kept[tap * width + channel] : input[column];
        sum = std::fma(weights.conv[tap * 3 * weights.width() + column], value, sum);
        if (tap > 0) kept[(tap - 1) * width + channel] = value;
      }
      mixed[part].push_back(sum * sigmoid(sum));
    }
  }
  auto& [query, key, value] = mixed;
  const float query_factor =
      reciprocal_root((row_sum(query.data(), query.data(), width) + kKdaNormEpsilon) * static_cast<float>(width));
  const float key_factor = reciprocal_root(row_sum(key.data(), key.data(), width) + kKdaNormEpsilon);
  for (size_t channel = 0; channel < width; ++channel) {
    query[channel] *= query_factor;
    key[channel] *= key_factor;
    const float logit = input[3 * weights.width() + first + channel] + weights.decay_bias[first + channel];
    const float decay = arithmetic::exp(weights.gate_lower_bound * sigmoid(weights.decay_rate[head] * logit));
    for (float& cell : std::span(state + channel * width, width)) cell = decayed(cell, decay);
  }
  const float update_rate = sigmoid(input[4 * weights.width() + head]);
  for (size_t column = 0; column < width; ++column) {
    const float update = update_rate * (value[column] - product_sum(key.data(), state + column, width, width));
    for (size_t channel = 0; channel < width; ++channel)
      state[channel * width + column] = std::fma(key[channel], update, state[channel * width + column]);
    output[first + column] = product_sum(query.data(), state + column, width, width);
  }
}

// The latents of a stretch of a context, weighted by exp(score - maximum). The last entry is the total of the weights.
struct WeightedLatents {
  float maximum = 0;
  Floats sums;

  void append(const WeightedLatents& later) {
    if (sums.empty()) {
      *this = later;
      return;
    }
    const SoftmaxJoin both = SoftmaxJoin::of(maximum, later.maximum);
    maximum = both.maximum;
    for (size_t index = 0; index < sums.size(); ++index) sums[index] = both.join(sums[index], later.sums[index]);
  }
};

WeightedLatents weigh_page(const float* query, float score_scale, Rows keys, Rows values) {
  WeightedLatents page{-INFINITY};
  Floats scores(keys.count);
  for (size_t position = 0; position < keys.count; ++position) {
    scores[position] = product_sum(query, keys.row(position), keys.width) * score_scale;
    page.maximum = std::fmax(page.maximum, scores[position]);
  }
  for (float& score : scores) score = arithmetic::exp(score - page.maximum);
  for (size_t column = 0; column < values.width; ++column)
    page.sums.push_back(product_sum(scores.data(), values.data + column, keys.count, values.stride));
  page.sums.push_back(row_sum(scores.data(), Floats(keys.count, 1).data(), keys.count));
  return page;
}

const float* entry_at(const AttentionContext& context, size_t position, size_t width) {
  return context.pages[position / kPagePositions] + position % kPagePositions * width;
}

// `expansion` is this head's rows. The key half is folded into the query, and the value half is applied last.
void attend_head(const AttentionWeights& weights, const float* expansion, const float* query,
                 const AttentionContext& context, float* output) {
  const size_t latent_width = weights.latent_width();
  Floats folded;
  for (size_t column = 0; column < latent_width; ++column)
    folded.push_back(product_sum(query, expansion + column, weights.key_width, latent_width));
  folded.insert(folded.end(), query + weights.key_width, query + weights.key_width + weights.shared_key_width);

  const float score_scale = reciprocal_root(static_cast<float>(weights.key_width + weights.shared_key_width));
  const size_t pages = divide_up(context.positions, kPagePositions);
  const size_t part_pages = divide_up(pages, kMaxContextParts);
  WeightedLatents whole;
  for (size_t first_page = 0; first_page < pages; first_page += part_pages) {
    WeightedLatents part;
    for (size_t page = first_page; page < std::min(pages, first_page + part_pages); ++page) {
      const size_t count = std::min(kPagePositions, context.positions - page * kPagePositions);
      const Rows entries = Rows::dense(context.pages[page], count, weights.entry_width());
      part.append(weigh_page(folded.data(), score_scale, entries, entries.columns(0, latent_width)));
    }
    whole.append(part);
  }
  const float inverse_total = reciprocal(whole.sums.back());
  for (float& sum : whole.sums) sum *= inverse_total;
  for (size_t index = 0; index < weights.value_width; ++index)
    output[index] =
        product_sum(whole.sums.data(), expansion + (weights.key_width + index) * latent_width, latent_width);
}

// The pages are joined first to last, with no parts.
void attend_head_plainly(const float* query, Rows keys, Rows values, float* output) {
  const float score_scale = reciprocal_root(static_cast<float>(keys.width));
  WeightedLatents whole;
  for (size_t first = 0; first < keys.count; first += kPagePositions) {
    const size_t count = std::min(kPagePositions, keys.count - first);
    whole.append(weigh_page(query, score_scale, keys.rows(first, count), values.rows(first, count)));
  }
  for (size_t column = 0; column < values.width; ++column)
    output[column] = whole.sums[column] * reciprocal(whole.sums.back());
}

template <typename Step>
void for_each_cell(Rows rows, Step step) {
  for (size_t row = 0; row < rows.count; ++row) {
    for (size_t column = 0; column < rows.width; ++column) step(rows.row(row)[column], row, column);
  }
}

class ReferenceBackend final : public Backend {
 public:
  std::string description() const override { return "reference"; }

  std::unique_ptr<Buffer> allocate(size_t size_bytes) override { return std::make_unique<HostBuffer>(size_bytes); }
  void upload(std::span<const std::byte> host, void* destination) override {
    std::ranges::copy(host, static_cast<std::byte*>(destination));
  }
  void download(const void* source, std::span<std::byte> host) override {
    std::copy_n(static_cast<const std::byte*>(source), host.size(), host.begin());
  }
  void finish() override {}

  void copy(Rows from, Rows to) override {
    for_each_cell(to, [&](float& cell, size_t row, size_t column) { cell = from.row(row)[column]; });
  }

  void add(Rows from, Rows to) override {
    for_each_cell(to, [&](float& cell, size_t row, size_t column) { cell += from.row(row)[column]; });
  }

  void multiply(const Matrix& weights, Rows input, Rows output) override {
    const Floats values = values_of(weights);
    for_each_cell(output, [&](float& cell, size_t row, size_t index) {
      const std::byte* scales = weights.row_range(index, 1).scales;
      cell = product_sum(input.row(row), &values[index * weights.columns], weights.columns, 1,
                         weights.format == WeightFormat::kMxfp4 ? scales : nullptr);
      if (weights.format == WeightFormat::kInt8) cell *= *reinterpret_cast<const float*>(scales);
    });
  }

  void rms_norm(Rows input, const float* weight, float epsilon, Rows output) override {
    float factor = 0;
    for_each_cell(output, [&](float& cell, size_t row, size_t column) {
      if (column == 0) factor = norm_factor(row_sum(input.row(row), input.row(row), input.width), input.width, epsilon);
      cell = weight[column] * (input.row(row)[column] * factor);
    });
  }

  void mix_residuals(std::span<const Rows> sources, const float* query, float epsilon, Rows output) override {
    const size_t width = output.width;
    for (size_t row = 0; row < output.count; ++row) {
      Floats shares;
      for (const Rows& source : sources) {
        const float* values = source.row(row);
        shares.push_back(row_sum(values, query, width) * norm_factor(row_sum(values, values, width), width, epsilon));
      }
      apply_softmax(shares.data(), shares.size());
      for_each_cell(output.rows(row, 1), [&](float& cell, size_t, size_t column) {
        cell = 0;
        for (size_t index = 0; index < sources.size(); ++index)
          cell = std::fma(shares[index], sources[index].row(row)[column], cell);
      });
    }
  }

  void activate_glu(Rows gate, Rows up, GluCaps caps) override {
    for_each_cell(gate, [&](float& cell, size_t row, size_t column) {
      cell = glu(cell, up.row(row)[column], SoftCap::of(caps.gate), SoftCap::of(caps.up));
    });
  }

  void activate_gelu(Rows values, const GeluSeries& series) override {
    for_each_cell(values, [&](float& cell, size_t, size_t) { cell = gelu(cell, series); });
  }

  void apply_sigmoid_gate(Rows logits, Rows values) override {
    for_each_cell(values, [&](float& cell, size_t row, size_t column) { cell *= sigmoid(logits.row(row)[column]); });
  }

  void rotate(Rows turns, Rows values, size_t head_width) override {
    for_each_cell(values, [&](float& cell, size_t row, size_t column) {
      const size_t columns_left = head_width - column % head_width;
      if (columns_left <= turns.width && columns_left % 2 == 0)
        turn_pair(turns.row(row) + turns.width - columns_left, &cell);
    });
  }

  void run_kda(const KdaWeights& weights, Rows input, std::span<const KdaSequence> sequences, Rows output) override {
    const size_t head_floats = weights.state_floats() / weights.heads;
    for (const KdaSequence& sequence : sequences) {
      Floats state(sequence.state, sequence.state + weights.state_floats());
      for (size_t index = 0; index < sequence.row_count; ++index) {
        const size_t row = sequence.first_row + index;
        for (size_t head = 0; head < weights.heads; ++head)
          advance_kda_head(weights, head, input.row(row), &state[head * head_floats], output.row(row));
        if (index + 1 == sequence.committed_rows) std::ranges::copy(state, sequence.state);
      }
    }
  }

  void attend(const AttentionWeights& weights, Rows queries, std::span<const AttentionContext> contexts,
              Rows output) override {
    const Floats expansion = values_of(weights.expansion);
    for (size_t row = 0; row < queries.count; ++row) {
      for (size_t head = 0; head < weights.heads; ++head) {
        attend_head(weights, &expansion[head * (expansion.size() / weights.heads)],
                    queries.row(row) + head * (weights.key_width + weights.shared_key_width), contexts[row],
                    output.row(row) + head * weights.value_width);
      }
    }
  }

  void attend_plainly(const PlainAttention& attention, Rows output) override {
    for (size_t row = 0; row < output.count; ++row) {
      for (size_t head = 0; head < attention.heads(); ++head) {
        attend_head_plainly(attention.head_of(attention.queries, head).row(row),
                            attention.head_of(attention.keys, head), attention.head_of(attention.values, head),
                            attention.head_of(output, head).row(row));
      }
    }
  }

  void score_positions(const IndexQueries& index, std::span<const AttentionContext> keys, Rows scores) override {
    const size_t width = index.key_width();
    Floats matches(index.heads());
    for (size_t row = 0; row < scores.count; ++row) {
      for (size_t position = 0; position < keys[row].positions; ++position) {
        const float* key = entry_at(keys[row], position, width);
        for (size_t head = 0; head < matches.size(); ++head)
          matches[head] = rectified(product_sum(index.queries.row(row) + head * width, key, width));
        scores.row(row)[position] = product_sum(index.head_weights.row(row), matches.data(), matches.size());
      }
    }
  }

  void gather_best(Rows scores, std::span<const AttentionContext> entries, size_t entry_width, Rows chosen) override {
    for (size_t row = 0; row < scores.count; ++row) {
      const auto rank_of = [&](size_t position) { return rank_of_score(scores.row(row)[position]); };
      std::vector<size_t> best(entries[row].positions);
      std::iota(best.begin(), best.end(), 0);
      std::ranges::stable_sort(best, std::greater(), rank_of);
      best.resize(std::min(best.size(), chosen.width / entry_width));
      std::ranges::sort(best);
      for_each_cell(
          Rows::dense(chosen.row(row), best.size(), entry_width), [&](float& cell, size_t place, size_t column) {
            cell = rank_of(best[place]) == kRankOfNan ? NAN : entry_at(entries[row], best[place], entry_width)[column];
          });
    }
  }

  std::vector<Route> route(const RouterWeights& weights, Rows logits) override {
    std::vector<Route> routes;
    for (size_t row = 0; row < logits.count; ++row) {
      std::vector<Route> all;
      for (uint32_t expert = 0; expert < logits.width; ++expert) {
        const float score = sigmoid(logits.row(row)[expert]);
        all.push_back({expert, score, score + weights.choice_bias[expert]});
      }
      const bool has_nan = std::ranges::any_of(all, [](const Route& choice) { return std::isnan(choice.score); });
      if (!has_nan) std::ranges::stable_sort(all, std::greater(), &Route::score);
      all.resize(weights.experts_per_row);
      std::ranges::sort(all, {}, &Route::expert);
      float total = has_nan ? NAN : 0;
      for (const Route& choice : all) total += choice.weight;
      for (Route& choice : all) choice.weight = route_weight(choice.weight, total, weights.scaling_factor);
      routes.insert(routes.end(), all.begin(), all.end());
    }
    return routes;
  }

  void run_experts(std::span<const ExpertWork> experts, Rows input, GluCaps caps) override {
    for (const ExpertWork& expert : experts) {
      const size_t count = expert.output.count;
      Floats gathered;
      for (const uint32_t row : expert.input_rows)
        gathered.insert(gathered.end(), input.row(row), input.row(row) + input.width);
      Floats inner(2 * count * expert.gate.rows);
      const Rows both = Rows::dense(inner.data(), 2 * count, expert.gate.rows);
      multiply(expert.gate, Rows::dense(gathered.data(), count, input.width), both.rows(0, count));
      multiply(expert.up, Rows::dense(gathered.data(), count, input.width), both.rows(count, count));
      activate_glu(both.rows(0, count), both.rows(count, count), caps);
      multiply(expert.down, both.rows(0, count), expert.output);
    }
  }

  void sum_rows(Rows input, std::span<const WeightedRow> terms, Rows output) override {
    for_each_cell(output, [&](float& cell, size_t row, size_t column) {
      const size_t row_terms = terms.size() / output.count;
      cell = 0;
      for (const WeightedRow& term : terms.subspan(row * row_terms, row_terms))
        cell = std::fma(term.weight, input.row(term.row)[column], cell);
    });
  }
};

}  // namespace

std::unique_ptr<Backend> make_reference_backend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace millrace
