#pragma once

#include "app/cli/generation_options.h"
#include "engine/replies/reply_record.h"

namespace millrace {

// The record of a reply of `run` or `chat`.
class ResumableReply {
 public:
  // If the same request was cut off before, it gets that seed and those tokens.
  ResumableReply(WorkStore& store, const Engine& engine, GenerationRequest& request, const GenerationOptions& options);

  ReplyRecord& record() { return record_; }
  // For each token of the reply, from its first.
  void take(TokenId token);

 private:
  ReplyRecord record_;
  size_t recorded_tokens_ = 0;
  size_t taken_tokens_ = 0;
};

}  // namespace millrace
