#include "engine/generation.h"

#include <algorithm>
#include <cmath>

#include "base/random.h"
#include "engine/text/json.h"

namespace millrace {
namespace {

struct Candidate {
  TokenId token;
  double weight;  // Its probability over the likeliest token's.
};

bool likelier(const Candidate& left, const Candidate& right) {
  return left.weight != right.weight ? left.weight > right.weight : left.token < right.token;
}

void keep_top_k(std::vector<Candidate>& candidates, size_t count) {
  if (count == 0 || count >= candidates.size()) return;
  std::nth_element(candidates.begin(), candidates.begin() + static_cast<ptrdiff_t>(count), candidates.end(), likelier);
  candidates.resize(count);
}

void keep_top_p(std::vector<Candidate>& candidates, double share) {
  if (share >= 1) return;
  std::sort(candidates.begin(), candidates.end(), likelier);
  double total = 0;
  for (const Candidate& candidate : candidates) total += candidate.weight;
  size_t count = 1;
  for (double kept = candidates[0].weight; kept < share * total && count < candidates.size();)
    kept += candidates[count++].weight;
  candidates.resize(count);
}

// A double would round most seeds.
std::optional<uint64_t> read_seed(const Field& seed) {
  if (seed.is_null()) return std::nullopt;
  if (const auto whole = parse_whole<uint64_t>(seed.value().text)) return whole;
  if (const auto negative = parse_whole<int64_t>(seed.value().text)) return static_cast<uint64_t>(*negative);
  seed.fail_type("a whole number of 64 bits");
}

}  // namespace

SamplingWishes read_wishes(const Field& body) {
  const auto number = [&](const char* key, double most) {
    return body[key].is_null() ? std::nullopt : std::optional(body[key].number_or(0, 0, most));
  };
  // Some clients send -1 for none.
  const std::optional<size_t> top_k = body["top_k"].value().text == "-1" ? 0 : body["top_k"].count(0);
  return {number("temperature", kMaxTemperature), top_k, number("top_p", 1), number("min_p", 1),
          read_seed(body["seed"])};
}

SamplingOptions SamplingWishes::for_raw_text() const {
  return {temperature.value_or(0),
          top_k.value_or(0),
          top_p.value_or(1),
          min_p.value_or(0),
          seed ? *seed : random_bits(),
          !seed};
}

SamplingOptions SamplingWishes::for_chat(const SamplingAdvice& checkpoint, bool has_tools) const {
  // Moonshot's filter is for tasks of a single step, and belongs to its temperature.
  const double moonshot_top_p = has_tools || temperature || checkpoint.temperature ? 1 : 0.95;
  return {temperature.value_or(checkpoint.temperature.value_or(1)),
          top_k.value_or(checkpoint.top_k),
          top_p.value_or(checkpoint.top_p.value_or(moonshot_top_p)),
          min_p.value_or(checkpoint.min_p),
          seed ? *seed : random_bits(),
          !seed};
}

std::vector<float> LogitAdjustments::apply(std::span<const float> logits, std::span<const TokenId> reply) const {
  std::vector<float> adjusted(logits.begin(), logits.end());
  for (const TokenId token : reply.last(std::min(reply.size(), repetition_tokens)))
    adjusted[token] = logits[token] > 0 ? logits[token] / repetition_penalty : logits[token] * repetition_penalty;
  std::vector<bool> has_occurred(logits.size());
  for (const TokenId token : reply) {
    adjusted[token] -= frequency_penalty + (has_occurred[token] ? 0 : presence_penalty);
    has_occurred[token] = true;
  }
  for (const auto& [token, bias] : biases) adjusted[token] += bias;
  return adjusted;
}

TokenId sample_token(std::span<const float> logits, const SamplingOptions& options, size_t position) {
  // A plain loop, since std::max_element reloads the best value for each logit, and the drives wait meanwhile.
  TokenId winner = 0;
  float largest = logits[0];
  for (TokenId token = 1; token < logits.size(); ++token) {
    if (logits[token] > largest) [[unlikely]]
      largest = logits[winner = token];
  }
  if (options.temperature == 0) return winner;

  std::vector<Candidate> candidates;
  candidates.reserve(logits.size());
  for (TokenId token = 0; token < logits.size(); ++token) {
    candidates.push_back({token, std::exp((double{logits[token]} - largest) / options.temperature)});
  }
  keep_top_k(candidates, options.top_k);
  keep_top_p(candidates, options.top_p);

  // Each token runs an exponential race at its own rate (the Gumbel-max trick). Unlike a walk along the cumulative
  // distribution, a similar distribution with the same draws, such as a drafter's, usually has the same winner.
  const uint64_t position_seed = Random(options.seed, position).next();
  double best_time = std::numeric_limits<double>::infinity();
  for (const Candidate& candidate : candidates) {
    if (candidate.weight == 0 || candidate.weight < options.min_p) continue;
    const double time = -std::log1p(-Random(position_seed, candidate.token).uniform()) / candidate.weight;
    if (time < best_time) {
      best_time = time;
      winner = candidate.token;
    }
  }
  return winner;
}

}  // namespace millrace
