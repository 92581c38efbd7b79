#include "measure/workload.h"

#include <algorithm>
#include <list>

#include "base/checksum.h"
#include "base/random.h"
#include "measure/route_generator.h"

namespace millrace {
namespace {

constexpr size_t kBriefPromptTokens = 2;

// One of a workload's clients.
struct Client final : GenerationObserver {
  void on_layer(const PassInfo&, const LayerReport& report) override {
    if (after_layer) after_layer(report);
  }
  void on_logits(std::span<const float> logits) override { checksum = checksum_of(std::as_bytes(logits)); }
  void on_token(TokenId token) override { last_token = token; }

  GenerationRequest request;
  std::unique_ptr<Conversation> conversation;
  std::shared_ptr<LocalReply> reply;
  std::function<void(const LayerReport&)> after_layer;
  uint64_t checksum = 0;
  std::optional<TokenId> last_token;
};

void fill_with_noise(Sequence& sequence, size_t positions) {
  std::vector<float> page(kPagePositions * sequence.bytes_per_position() / sizeof(float));
  Random random(0);
  for (float& value : page) value = static_cast<float>(random.uniform() - 0.5);
  sequence.begin_loading(positions);
  for (size_t first = 0; first < positions; first += kPagePositions)
    sequence.load_entries(first, std::as_bytes(std::span(page)));
  sequence.finish_loading(positions, std::vector<std::byte>(sequence.fixed_bytes()));
}

RouteInjection delayed(const RouteInjection& injection, size_t positions) {
  const auto delay = [positions](const RouteInjection::Source& source) -> RouteInjection::Source {
    if (!source) return {};
    return [source, positions](size_t layer, size_t position) { return source(layer, position - positions); };
  };
  return {delay(injection.routes), delay(injection.predictions), injection.sequence_stride};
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
  require(!is_batch_ || context_positions_ == 0, "a batch begins with no state");
  engine_.model().inject_routes(delayed(routes, context_positions_));
  const size_t positions = clients_ * round_up(context_positions_ + prompt.size() + decode_tokens, kPagePositions);
  if (context_positions_ > 0) engine_.make_room_for({positions});
  const size_t prompt_passes =
      divide_up(clients_ * prompt.size(), engine_.rows_per_pass(positions, is_batch_ ? clients_ : 1));
  const size_t total_layers = (prompt_passes + decode_tokens) * engine_.config().layers();

  std::list<Client> clients;
  PhaseStats stats;
  size_t layers_done = 0;
  const auto show_progress = [&](const PassProgress&) {
    if (hooks.progress) hooks.progress(std::min(1.0, ratio(++layers_done, total_layers)));
  };
  Scheduler scheduler(
      engine_, {.after_layer = show_progress, .after_pass = [&](const PhaseStats& of_pass) { stats = of_pass; }});
  for (size_t number = 0; number < clients_; ++number) {
    Client& client = clients.emplace_back();
    const std::vector<TokenId> earlier(context_positions_);
    if (!is_batch_)
      client.conversation = std::make_unique<Conversation>(Conversation{{engine_.model().new_sequence(), earlier}});
    if (context_positions_ > 0) fill_with_noise(client.conversation->context.sequence, context_positions_);
    client.request = {.prompt = earlier,
                      .max_new_tokens = decode_tokens + 1,
                      .ignores_stop_tokens = true,
                      .draft_width = 0,
                      .computes_whole_prompt = true};
    for (const TokenId token : prompt) client.request.prompt.push_back((token + number) % engine_.config().vocab_size);
    scheduler.submit(client.reply = std::make_shared<LocalReply>(client.request, client, client.conversation.get(),
                                                                 is_batch_ ? Urgency::kBatch : Urgency::kAwaited));
  }
  Client& last = clients.back();
  last.after_layer = hooks.after_layer;

  // The time is the whole step's, so that it includes the scheduler's own.
  const auto timed_step = [&] {
    stats = {};
    const Stopwatch time;
    scheduler.step();
    stats.seconds = time.seconds();
    for (const Client& client : clients) client.reply->throw_if_failed();
    if (stats.passes == 0) fail("the benchmark has outgrown the memory; ask for fewer tokens, or raise --memory");
    return Pass{stats, last.checksum, last.last_token.value_or(0)};
  };
  std::vector<Pass> parts;
  while (!last.last_token) parts.push_back(timed_step());
  std::vector<Pass> passes = {{total_of(parts), last.checksum, parts.back().likeliest}};
  for (size_t index = 0; index < decode_tokens; ++index) {
    if (hooks.before_decoding) hooks.before_decoding(index);
    passes.push_back(timed_step());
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
  work.uploaded_bytes = static_cast<double>(reads.expert_bytes_uploaded + reads.trunk_bytes_uploaded +
                                            reads.expert_bytes_on_cpu + reads.trunk_bytes_on_cpu);
  return work;
}

}  // namespace millrace
