#include "app/cli/resumable_reply.h"

#include "app/terminal/console.h"

namespace millrace {
namespace {

std::string key_of(const Engine& engine, const GenerationRequest& request, const GenerationOptions& options) {
  return RequestKey(identify_weights(engine.stored()))
      .add_sampling(request.sampling, request.adjustments)
      .add_prompt(request.view())
      .add_ids(request.stop_tokens)
      .add_number(request.max_new_tokens)
      .add_number(options.thinking_budget_tokens.value_or(SIZE_MAX))
      .add_text(options.json_schema.value_or(""))
      .text();
}

}  // namespace

ResumableReply::ResumableReply(WorkStore& store, const Engine& engine, GenerationRequest& request,
                               const GenerationOptions& options)
    : record_(store, key_of(engine, request, options), request.sampling) {
  request.sampling.seed = record_.seed();
  record_.read(0, 0, [&](const RecordedStep& step) {
    if (!step.finish_reason) request.written.push_back(*step.token);
  });
  recorded_tokens_ = request.written.size();
  if (recorded_tokens_ == 0) return;
  console().note(fmt::format(
      "going on with a reply that was cut off after {} token{}{}", recorded_tokens_, recorded_tokens_ == 1 ? "" : "s",
      record_.would_differ_afresh() ? fmt::format("; Ctrl-C within {} s gives it up", ReplyRecord::kAtOnceSeconds)
                                    : ""));
}

void ResumableReply::take(TokenId token) {
  if (taken_tokens_++ == recorded_tokens_) record_.write(0, recorded_tokens_++, {.token = token});
}

}  // namespace millrace
