#include "measure/workload.h"

#include <algorithm>

#include "base/checksum.h"
#include "base/random.h"
#include "measure/route_generator.h"
#include "measure/route_table.h"

namespace millrace {
namespace {

constexpr size_t kBriefPromptTokens = 2;

struct Follower final : PassObserver {
  std::function<void(const LayerReport&)> after_layer;
  std::vector<TokenId> likeliest;  // Of each client.
  uint64_t checksum = 0;

  void on_layer(const LayerReport& report) override { after_layer(report); }
  void on_logits(size_t share, size_t position, std::span<const float> logits) override {
    likeliest[share] = sample_token(logits, {}, position + 1);
    checksum = checksum_of(std::as_bytes(logits));
  }
};

void fill_with_noise(Sequence& sequence, size_t positions) {
  std::vector<float> page(kPagePositions * sequence.bytes_per_position() / sizeof(float));
  Random random(0);
  for (float& value : page) value = static_cast<float>(random.uniform() - 0.5);
  sequence.begin_loading(positions);
  for (size_t first = 0; first < positions; first += kPagePositions)
    sequence.load_entries(first, std::as_bytes(std::span(page)));
  sequence.finish_loading(positions, std::vector<std::byte>(sequence.kda_bytes()));
}

RouteInjection delayed(const RouteInjection& injection, size_t positions) {
  const auto delay = [positions](const RouteInjection::Source& source) -> RouteInjection::Source {
    if (!source) return {};
    return [source, positions](size_t layer, size_t position) { return source(layer, position - positions); };
  };
  return {delay(injection.routes), delay(injection.predictions), injection.share_positions};
}

}  // namespace

std::vector<TokenId> random_prompt(const ModelConfig& config, size_t tokens, uint64_t seed) {
  Random random(seed);
  std::vector<TokenId> prompt;
  while (prompt.size() < tokens) prompt.push_back(static_cast<TokenId>(random.below(config.vocab_size)));
  return prompt;
}

Workload::Workload(Engine& engine, std::vector<TokenId> prompt, size_t decode_tokens, uint64_t seed,
                   bool generated_routes, size_t routed_experts, size_t clients)
    : engine_(engine), prompt_(std::move(prompt)), decode_tokens_(decode_tokens), clients_(clients) {
  const ModelConfig& config = engine.config();
  check_tokens(config, prompt_, decode_tokens);
  if (!generated_routes) return;
  ModelConfig routed = config;
  if (routed_experts > 0) routed.moe.experts = routed_experts;
  ThreadPool pool(engine.threads(), engine.cancellation());
  const size_t positions = prompt_.size() + decode_tokens;
  routes_ = tabulate_routes(routed, seed, 0, positions, pool, clients);
  const size_t next_text = round_up(positions, RouteGenerator::kTextPositions);
  brief_routes_ = tabulate_routes(routed, seed, next_text, kBriefPromptTokens + 1, pool, clients);
}

Workload::~Workload() { engine_.model().inject_routes({}); }

std::vector<Workload::Pass> Workload::run_briefly(const Hooks& hooks) const {
  return run(std::span(prompt_).first(std::min(kBriefPromptTokens, prompt_.size())), 1, brief_routes_, hooks);
}

std::vector<Workload::Pass> Workload::run(std::span<const TokenId> prompt, size_t decode_tokens,
                                          const RouteInjection& routes, const Hooks& hooks) const {
  engine_.model().inject_routes(delayed(routes, context_positions_));
  const size_t positions = clients_ * round_up(context_positions_ + prompt.size() + decode_tokens, kPagePositions);
  const size_t most_rows = std::max<size_t>(engine_.rows_per_pass(positions) / clients_, 1);
  std::vector<std::span<const TokenId>> prompt_passes;
  for (auto rest = prompt; !rest.empty(); rest = rest.subspan(prompt_passes.back().size()))
    prompt_passes.push_back(rest.first(next_pass_rows(rest.size(), most_rows)));
  std::vector<Sequence> sequences;
  while (sequences.size() < clients_) sequences.push_back(engine_.model().new_sequence());
  if (context_positions_ > 0) {
    engine_.make_room_for(positions);
    for (Sequence& sequence : sequences) fill_with_noise(sequence, context_positions_);
  }
  Follower follower;
  follower.likeliest.resize(clients_);
  size_t layers_done = 0;
  follower.after_layer = [&](const LayerReport& report) {
    if (hooks.after_layer) hooks.after_layer(report);
    if (hooks.progress)
      hooks.progress(ratio(++layers_done, (prompt_passes.size() + decode_tokens) * engine_.config().layers()));
  };
  // With no part of the prompt, each client goes on with its likeliest token.
  const auto timed_pass = [&](std::span<const TokenId> part) {
    std::vector<std::vector<TokenId>> tokens(clients_);
    std::vector<PassShare> shares(clients_);
    for (size_t client = 0; client < clients_; ++client) {
      for (const TokenId token : part) tokens[client].push_back((token + client) % engine_.config().vocab_size);
      if (part.empty()) tokens[client] = {follower.likeliest[client]};
      shares[client] = {&sequences[client], tokens[client]};
    }
    return Pass{engine_.timed_pass(shares, follower), follower.checksum, follower.likeliest.back()};
  };

  std::vector<Pass> parts(prompt_passes.size());
  std::transform(prompt_passes.begin(), prompt_passes.end(), parts.begin(), timed_pass);
  std::vector<Pass> passes = {{total_of(parts), follower.checksum, follower.likeliest.back()}};
  for (size_t index = 0; index < decode_tokens; ++index) {
    if (hooks.before_decoding) hooks.before_decoding(index);
    passes.push_back(timed_pass({}));
  }
  return passes;
}

PhaseStats total_of(std::span<const Workload::Pass> passes) {
  PhaseStats total;
  for (const Workload::Pass& pass : passes) total = total + pass.stats;
  return total;
}

PassWork work_done(const Engine& engine, const PhaseStats& stats, size_t context) {
  const ReadCounters& reads = stats.reads;
  const auto needed_bytes = static_cast<double>(reads.experts_needed * expert_layout(engine.config().moe).size_bytes);
  PassWork work = pass_work(engine.config(), stats.passes, context, stats.rows, needed_bytes,
                            multiplied_trunk_bytes(engine.stored().catalogue));
  work.read_bytes = static_cast<double>(reads.expert_bytes_read + reads.trunk_bytes_read);
  work.uploaded_bytes = static_cast<double>(reads.expert_bytes_uploaded + reads.trunk_bytes_uploaded);
  return work;
}

}  // namespace millrace
