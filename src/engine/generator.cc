#include "engine/generator.h"

#include <algorithm>
#include <new>

namespace millrace {

size_t next_pass_rows(size_t rows_left, size_t most_rows) {
  return divide_up(rows_left, divide_up(rows_left, most_rows));
}

void check_prompt(const ModelConfig& config, std::span<const TokenId> prompt) {
  if (prompt.empty()) fail("the prompt is empty; give at least one token");
  check_tokens(config, prompt, 0);
}

void Generator::rewind_for(const GenerationRequest& request) {
  // Logits are not kept, so a position whose logits are wanted is always computed.
  const auto reusable = std::span(request.prompt).first(request.logits_for_prompt ? 0 : request.prompt.size() - 1);
  std::vector<TokenId>& tokens = context_.tokens;
  const auto shared = static_cast<size_t>(
      std::mismatch(tokens.begin(), tokens.end(), reusable.begin(), reusable.end()).first - tokens.begin());
  if (context_.sequence.intact() && shared == tokens.size()) return;
  if (snapshot_.length > shared) snapshot_ = {};
  tokens.resize(snapshot_.length);
  context_.sequence.restore(snapshot_);
}

void Generator::run(Continuation& continuation, bool takes_snapshot) {
  engine_.rows_per_pass(continuation.positions());  // Refuses a prompt that memory cannot hold.
  continuation.start(continuation.positions());
  while (const size_t rows_left = continuation.rows_to_catch_up()) {
    const Turn turn{&continuation, next_pass_rows(rows_left, engine_.rows_per_pass(continuation.positions()))};
    take_turns(engine_, {&turn, 1});
  }
  if (takes_snapshot) {
    snapshot_ = {};
    snapshot_ = context_.sequence.snapshot();
  }
  for (continuation.deliver(); !continuation.is_finished(); continuation.deliver()) {
    if (!engine_.plan().fits(continuation.positions(), 1)) return continuation.cut_short();
    const Turn turn{&continuation, engine_.rows_per_pass(continuation.positions())};
    take_turns(engine_, {&turn, 1});
  }
}

Generation Generator::generate(const GenerationRequest& request, GenerationObserver& observer) {
  check_prompt(engine_.config(), request.prompt);
  Continuation continuation(engine_, context_, request, observer);
  try {
    rewind_for(request);
    run(continuation, request.expect_follow_up);
  } catch (const Cancelled&) {
    // The result says so, since the continuation is not finished.
  } catch (const Error& error) {
    throw GenerationFailed(error.what(), continuation.abandon());
  } catch (const std::bad_alloc&) {
    throw GenerationFailed("out of memory; close other programs, or lower --memory", continuation.abandon());
  }
  Generation result = continuation.end();
  engine_.save_usage();
  return result;
}

}  // namespace millrace
