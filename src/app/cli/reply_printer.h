// What `run` and `chat` show and record while a reply is written.
#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "app/cli/resumable_reply.h"
#include "base/file.h"
#include "base/stopwatch.h"
#include "engine/scheduler.h"
#include "engine/text/reply_parser.h"
#include "engine/time_left.h"

namespace millrace {

// In a chat, reasoning goes aside and only the answer is the result.
class EventPrinter {
 public:
  void show(const ReplyEvent& event);
  void finish();

 private:
  bool in_reasoning_ = false;
  bool is_line_open_ = false;
};

// Turns generated ids into text as they come.
class ReplyPrinter {
 public:
  // `chat` is null for raw text, which can do without a tokenizer. With `silent` the text is only collected.
  ReplyPrinter(const Tokenizer* tokenizer, const ChatRequest* chat, bool silent)
      : text_(tokenizer, chat), silent_(silent) {}

  void push(TokenId token) { show(text_.push(token)); }
  void finish();

  // Raw text is all content.
  const ChatMessage& message() const { return text_.message(); }

 private:
  void show(const std::vector<ReplyEvent>& events);

  ReplyText text_;
  bool silent_;
  EventPrinter printer_;
};

// Files that a generation writes as it goes.
struct PassRecords {
  std::optional<File> logits;
  std::optional<File> routes;
  std::optional<File> events;
  std::shared_ptr<Timeline> timeline;
  std::unique_ptr<ResumableReply> reply;
};

// Follows a generation for the user: text, progress, records, and time by layer.
class PassReporter final : public GenerationObserver {
 public:
  PassReporter(const Engine& engine, ReplyPrinter& printer, const PassRecords& records);

  // Shows the tokens that are written already, and then generates the rest.
  Generation generate(Generator& generator, const GenerationRequest& request);

  void on_pass(const PassInfo& pass) override;
  void on_layer(const PassInfo& pass, const LayerReport& report) override;
  void on_logits(std::span<const float> logits) override;
  void on_pass_end(const PassInfo& pass, const PhaseStats& of_this_pass) override;
  void on_token(TokenId token) override;

  void print_layer_profile() const;

 private:
  struct LayerTime {
    double attention_seconds = 0;
    double feed_forward_seconds = 0;
    double read_wait_seconds = 0;
  };

  void show_progress(const PassInfo& pass, size_t layers_done);

  const Engine& engine_;
  ReplyPrinter& printer_;
  const PassRecords& records_;
  double pass_start_seconds_ = 0;
  TimeLeft time_left_;
  uint64_t bytes_before_pass_ = 0;
  std::vector<std::string> draft_routes_;              // The lines of each draft row, until it is known to be kept.
  std::array<std::vector<LayerTime>, 2> layer_times_;  // Prompt, then decode.
};

}  // namespace millrace
