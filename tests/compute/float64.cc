#include "float64.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <complex>
#include <cstring>
#include <numbers>
#include <numeric>

namespace millrace::float64 {
namespace {

using Vector = std::vector<double>;

// For one step of arithmetic, as a share of the terms' size: 16 units in float32's last place.
constexpr double kStepSlack = 0x1p-19;
// For a chain of steps on values near 1.
constexpr double kChainSlack = 2e-5;
// Results this small may underflow.
constexpr double kNegligible = 1e-30;

Value after_step(double exact, double size) { return {exact, kStepSlack * std::abs(size) + kNegligible}; }

std::vector<Value> after_chain(const Vector& row) {
  std::vector<Value> values;
  for (const double exact : row) values.push_back({exact, kChainSlack * (1 + std::abs(exact))});
  return values;
}

Vector widen(const Floats& row) { return {row.begin(), row.end()}; }

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double dot(const Vector& left, const Vector& right) {
  double sum = 0;
  for (size_t index = 0; index < left.size(); ++index) sum += left[index] * right[index];
  return sum;
}

double root_mean_square(const Vector& x, double epsilon) {
  return std::sqrt(dot(x, x) / static_cast<double>(x.size()) + epsilon);
}

Vector softmax(Vector scores) {
  const double largest = *std::max_element(scores.begin(), scores.end());
  double total = 0;
  for (double& score : scores) total += score = std::exp(score - largest);
  for (double& score : scores) score /= total;
  return scores;
}

double glu(double gate, double up, GluCaps caps) {
  return caps.gate * std::tanh(gate / caps.gate) * sigmoid(gate) * caps.up * std::tanh(up / caps.up);
}

uint32_t word_at(const std::vector<uint8_t>& bytes, size_t index) {
  uint32_t word = 0;
  std::memcpy(&word, &bytes.at(4 * index), 4);
  return word;
}

double packed_weight_at(const HostMatrix& matrix, size_t row, size_t column) {
  constexpr std::array<size_t, 4> kRunStarts = {0, 16, 8, 24};
  const size_t group = (row * matrix.columns + column) / 32 * 48;
  const size_t place = kRunStarts[column % 32 / 8] + column % 8;
  const uint32_t code = place < 16 ? matrix.values[group + 32 + place] % 16 : matrix.values[group + 16 + place] / 16;
  uint32_t high_byte = code / 8 * 128 + word_at(matrix.scales, row) % 128 + code % 8;
  for (size_t patch = word_at(matrix.scales, row) / 128; patch < word_at(matrix.scales, row + 1) / 128; ++patch) {
    if (word_at(matrix.patches, patch) / 256 == column) high_byte = word_at(matrix.patches, patch) % 256;
  }
  return std::bit_cast<float>(high_byte << 24 | uint32_t{matrix.values[group + place]} << 16);
}

double weight_at(const HostMatrix& matrix, size_t index) {
  const size_t row = index / matrix.columns;
  if (matrix.format == WeightFormat::kPackedBf16) return packed_weight_at(matrix, row, index % matrix.columns);
  if (matrix.format == WeightFormat::kInt8) {
    return static_cast<int8_t>(matrix.values[index]) * double{std::bit_cast<float>(word_at(matrix.scales, row))};
  }
  if (matrix.format == WeightFormat::kMxfp4) {
    constexpr std::array<double, 16> kCodes = {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6};
    const int scale = matrix.scales[index / 32];
    const int code = index % 2 == 0 ? matrix.values[index / 2] % 16 : matrix.values[index / 2] / 16;
    return scale == 255 ? kNan : std::ldexp(kCodes[code], scale - 127);
  }
  const size_t size_bytes = matrix.format == WeightFormat::kBf16 ? 2 : 4;
  uint32_t bits = 0;
  for (size_t byte = 0; byte < size_bytes; ++byte) {
    bits = bits >> 8 | uint32_t{matrix.values[index * size_bytes + byte]} << 24;
  }
  return std::bit_cast<float>(bits);
}

std::vector<Vector> decode(const HostMatrix& matrix) {
  std::vector<Vector> rows(matrix.rows, Vector(matrix.columns));
  for (size_t row = 0; row < matrix.rows; ++row) {
    for (size_t column = 0; column < matrix.columns; ++column) {
      rows[row][column] = weight_at(matrix, row * matrix.columns + column);
    }
  }
  return rows;
}

Vector product(const std::vector<Vector>& matrix, const Vector& x) {
  Vector result;
  for (const Vector& row : matrix) result.push_back(dot(row, x));
  return result;
}

template <typename Formula>
Expected each_cell(size_t count, size_t width, Formula formula) {
  Expected expected(count);
  for (size_t row = 0; row < count; ++row) {
    for (size_t column = 0; column < width; ++column) expected[row].push_back(formula(row, column));
  }
  return expected;
}

// q, k and v of one position, after the convolution and SiLU.
Vector convolve(const Kda& kda, const Table& input, size_t position) {
  const size_t taps = kda.sizes.conv_taps;
  Vector channels(3 * kda.sizes.width());
  for (size_t channel = 0; channel < channels.size(); ++channel) {
    double sum = 0;
    for (size_t age = 0; age < taps && age <= position; ++age) {
      sum += double{kda.conv[(taps - 1 - age) * channels.size() + channel]} * input[position - age][channel];
    }
    channels[channel] = sum * sigmoid(sum);
  }
  return channels;
}

Vector unit_length(Vector x) {
  const double length = std::sqrt(dot(x, x) + 1e-6);
  for (double& value : x) value /= length;
  return x;
}

}  // namespace

testing::AssertionResult matches(const Table& actual, const Expected& expected) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "the row counts differ";
  for (size_t row = 0; row < actual.size(); ++row) {
    if (actual[row].size() != expected[row].size()) return testing::AssertionFailure() << "the widths differ";
    for (size_t column = 0; column < actual[row].size(); ++column) {
      const auto [exact, slack] = expected[row][column];
      const float value = actual[row][column];
      if (std::isnan(exact) ? std::isnan(value) : std::abs(value - exact) <= slack) continue;
      return testing::AssertionFailure() << fmt::format("row {}, column {} is {}, not within {} of {}", row, column,
                                                        value, slack, exact);
    }
  }
  return testing::AssertionSuccess();
}

Expected multiply(const HostMatrix& weights, const Table& input) {
  const std::vector<Vector> matrix = decode(weights);
  return each_cell(input.size(), weights.rows, [&](size_t row, size_t output) {
    double sum = 0;
    double size = 0;
    for (size_t column = 0; column < weights.columns; ++column) {
      const double term = matrix[output][column] * input[row][column];
      sum += term;
      size += std::abs(term);
    }
    return after_step(sum, size);
  });
}

Expected rms_norm(const Table& input, const Floats& weight, double epsilon) {
  Vector sizes;
  for (const Floats& row : input) sizes.push_back(root_mean_square(widen(row), epsilon));
  return each_cell(input.size(), weight.size(), [&](size_t row, size_t column) {
    const double exact = double{weight[column]} * input[row][column] / sizes[row];
    return after_step(exact, exact);
  });
}

Expected mix_residuals(const std::vector<Table>& sources, const Floats& query, double epsilon) {
  Expected expected;
  for (size_t row = 0; row < sources[0].size(); ++row) {
    Vector scores;
    for (const Table& source : sources) {
      scores.push_back(dot(widen(query), widen(source[row])) / root_mean_square(widen(source[row]), epsilon));
    }
    const Vector shares = softmax(scores);
    Vector mixed(query.size());
    for (size_t index = 0; index < sources.size(); ++index) {
      for (size_t column = 0; column < mixed.size(); ++column) {
        mixed[column] += shares[index] * sources[index][row][column];
      }
    }
    expected.push_back(after_chain(mixed));
  }
  return expected;
}

Expected activate_glu(const Table& gate, const Table& up, GluCaps caps) {
  return each_cell(gate.size(), gate[0].size(), [&](size_t row, size_t column) {
    const double exact = glu(gate[row][column], up[row][column], caps);
    return after_step(exact, exact);
  });
}

Expected rotate(const Table& turns, const Table& values, size_t head_width) {
  const size_t plain_width = head_width - turns[0].size();
  return each_cell(values.size(), values[0].size(), [&](size_t row, size_t column) {
    if (column % head_width < plain_width) return Value{values[row][column], 0};
    const size_t at = column % head_width - plain_width;
    const std::complex<double> pair(values[row][column - at % 2], values[row][column - at % 2 + 1]);
    const std::complex<double> turned =
        pair * std::complex<double>(turns[row][at - at % 2], turns[row][at - at % 2 + 1]);
    return after_step(at % 2 == 0 ? turned.real() : turned.imag(), std::abs(turned));
  });
}

Expected activate_gelu(const Table& values, Gelu kind) {
  Expected expected;
  for (const Floats& row : values) {
    std::vector<Value>& results = expected.emplace_back();
    for (const double x : row) {
      const double step = kind == Gelu::kByErf
                              ? std::erf(x / std::numbers::sqrt2)
                              : std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x));
      results.push_back(after_step(x * (1 + step) / 2, x));
    }
  }
  return expected;
}

Expected apply_sigmoid_gate(const Table& logits, const Table& values) {
  return each_cell(values.size(), values[0].size(), [&](size_t row, size_t column) {
    const double exact = values[row][column] * sigmoid(logits[row][column]);
    return after_step(exact, exact);
  });
}

Expected sum_rows(const Table& input, const std::vector<WeightedRow>& terms, size_t terms_per_row) {
  return each_cell(terms.size() / terms_per_row, input[0].size(), [&](size_t row, size_t column) {
    double sum = 0;
    double size = 0;
    for (const WeightedRow& term : std::span(terms).subspan(row * terms_per_row, terms_per_row)) {
      sum += double{term.weight} * input[term.row][column];
      size += std::abs(term.weight * input[term.row][column]);
    }
    return after_step(sum, size);
  });
}

Expected run_expert(const Expert& expert, const Table& input, GluCaps caps) {
  const std::vector<Vector> gate = decode(expert.gate);
  const std::vector<Vector> up = decode(expert.up);
  const std::vector<Vector> down = decode(expert.down);
  Expected expected;
  for (const Floats& row : input) {
    const Vector x = widen(row);
    Vector inner(gate.size());
    for (size_t index = 0; index < inner.size(); ++index) {
      inner[index] = glu(dot(gate[index], x), dot(up[index], x), caps);
    }
    expected.push_back(after_chain(product(down, inner)));
  }
  return expected;
}

Expected route(const Table& logits, const Floats& bias, size_t experts_per_row, double scaling_factor) {
  Expected expected;
  for (const Floats& row : logits) {
    std::vector<size_t> chosen(row.size());
    std::iota(chosen.begin(), chosen.end(), 0);
    std::stable_sort(chosen.begin(), chosen.end(), [&](size_t left, size_t right) {
      return sigmoid(row[left]) + bias[left] > sigmoid(row[right]) + bias[right];
    });
    chosen.resize(experts_per_row);
    std::sort(chosen.begin(), chosen.end());
    double total = 1e-20;
    for (const size_t expert : chosen) total += sigmoid(row[expert]);
    std::vector<Value>& routes = expected.emplace_back();
    for (const size_t expert : chosen) {
      const double share = scaling_factor * sigmoid(row[expert]) / total;
      routes.push_back({static_cast<double>(expert), 0});
      routes.push_back(after_step(share, share));
    }
  }
  return expected;
}

Expected run_kda(const Kda& kda, const Table& input) {
  const size_t d = kda.sizes.head_width;
  const size_t width = kda.sizes.width();
  // Column j of head h's matrix is state[h * d + j].
  std::vector<Vector> state(width, Vector(d));
  Expected expected;
  for (size_t position = 0; position < input.size(); ++position) {
    const Vector channels = convolve(kda, input, position);
    Vector output(width);
    for (size_t head = 0; head < kda.sizes.heads; ++head) {
      const size_t first = head * d;
      const Vector query = unit_length(slice(channels, first, d));
      const Vector key = unit_length(slice(channels, width + first, d));
      const double update_rate = sigmoid(input[position][4 * width + head]);
      Vector decay(d);
      for (size_t i = 0; i < d; ++i) {
        const double logit = double{input[position][3 * width + first + i]} + kda.decay_bias[first + i];
        decay[i] = std::exp(kda.sizes.gate_lower_bound * sigmoid(kda.decay_rate[head] * logit));
      }
      for (size_t j = first; j < first + d; ++j) {
        for (size_t i = 0; i < d; ++i) state[j][i] *= decay[i];
        const double update = update_rate * (channels[2 * width + j] - dot(state[j], key));
        for (size_t i = 0; i < d; ++i) state[j][i] += key[i] * update;
        output[j] = dot(state[j], query) / std::sqrt(static_cast<double>(d));
      }
    }
    expected.push_back(after_chain(output));
  }
  return expected;
}

Expected attend(const Attention& attention, const Table& queries, const Table& entries,
                const std::vector<size_t>& positions) {
  const AttentionWeights& sizes = attention.sizes;
  const size_t latent_width = attention.expansion.columns;
  const size_t query_width = sizes.key_width + sizes.shared_key_width;
  const std::vector<Vector> expansion = decode(attention.expansion);
  std::vector<Vector> expanded;
  for (const Floats& entry : entries) expanded.push_back(product(expansion, widen(slice(entry, 0, latent_width))));

  Expected expected;
  for (size_t row = 0; row < queries.size(); ++row) {
    Vector output(sizes.heads * sizes.value_width);
    for (size_t head = 0; head < sizes.heads; ++head) {
      const size_t first_key = head * (sizes.key_width + sizes.value_width);
      Vector scores(positions[row]);
      for (size_t seen = 0; seen < scores.size(); ++seen) {
        for (size_t i = 0; i < query_width; ++i) {
          const double key =
              i < sizes.key_width ? expanded[seen][first_key + i] : entries[seen][latent_width + i - sizes.key_width];
          scores[seen] += queries[row][head * query_width + i] * key;
        }
        scores[seen] /= std::sqrt(static_cast<double>(query_width));
      }
      const Vector shares = softmax(scores);
      for (size_t seen = 0; seen < shares.size(); ++seen) {
        for (size_t i = 0; i < sizes.value_width; ++i) {
          output[head * sizes.value_width + i] += shares[seen] * expanded[seen][first_key + sizes.key_width + i];
        }
      }
    }
    expected.push_back(after_chain(output));
  }
  return expected;
}

Expected attend_plainly(const Table& queries, const Table& keys, const Table& values, size_t head_width) {
  Expected expected;
  for (const Floats& query : queries) {
    Vector output(query.size());
    for (size_t first = 0; first < query.size(); first += head_width) {
      Vector scores;
      for (const Floats& key : keys) {
        scores.push_back(dot(widen(slice(query, first, head_width)), widen(slice(key, first, head_width))) /
                         std::sqrt(static_cast<double>(head_width)));
      }
      const Vector shares = softmax(scores);
      for (size_t seen = 0; seen < shares.size(); ++seen) {
        for (size_t i = first; i < first + head_width; ++i) output[i] += shares[seen] * values[seen][i];
      }
    }
    expected.push_back(after_chain(output));
  }
  return expected;
}

Expected score_positions(const Table& queries, const Table& head_weights, const Table& keys) {
  Expected expected;
  for (size_t row = 0; row < queries.size(); ++row) {
    Vector scores;
    for (const Floats& key : keys) {
      double& score = scores.emplace_back();
      for (size_t head = 0; head < head_weights[row].size(); ++head) {
        const double match = dot(widen(slice(queries[row], head * key.size(), key.size())), widen(key));
        score += head_weights[row][head] * (match < 0 ? 0 : match);
      }
    }
    expected.push_back(after_chain(scores));
  }
  return expected;
}

}  // namespace millrace::float64
