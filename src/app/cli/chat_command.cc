#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <utility>

#include "app/cli/command_line.h"
#include "app/cli/console.h"
#include "app/cli/generation_options.h"
#include "app/cli/line_editor.h"
#include "app/cli/prompt_input.h"
#include "app/cli/reply_printer.h"
#include "app/cli/stats_report.h"
#include "base/units.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/inventory/recovery.h"

namespace millrace {
namespace {

constexpr std::string_view kHelp =
    "End a line with \\ to go on. Ctrl-C stops a reply, /clear starts over, /exit or Ctrl-D leaves.";

constexpr std::array<std::string_view, 3> kChatCommands = {"/clear", "/exit", "/help"};

std::optional<std::string> read_piped_line() {
  std::string line;
  int character = 0;
  while ((character = std::getchar()) != EOF && character != '\n') {
    if (line.size() == kMaxPromptInputBytes)
      fail("a line is longer than the limit of {}; shorten it", format_bytes(kMaxPromptInputBytes));
    line += static_cast<char>(character);
  }
  if (std::ferror(stdin) != 0) fail("cannot read standard input: {}; check where it comes from", describe_errno(errno));
  if (character == EOF && line.empty()) return std::nullopt;
  line.erase(0, byte_order_mark_bytes(line));
  if (line.ends_with('\r')) line.pop_back();
  return line;
}

// Joins the lines that end in a backslash. Gives nothing at the end of the input.
std::optional<std::string> read_message(LineEditor* editor) {
  std::optional<std::string> message;
  bool offered_to_leave = false;
  while (true) {
    std::optional<std::string> line;
    if (editor == nullptr) {
      line = read_piped_line();
    } else if (LineEditor::Line typed = editor->read(message ? "  " : "> ");
               typed.ending == LineEditor::Ending::kEnter) {
      line = std::move(typed.text);
    } else if (typed.ending == LineEditor::Ending::kCtrlC) {
      // One Ctrl-C too many for a reply must not cost the conversation.
      const bool was_empty = !message && typed.text.empty();
      if (std::exchange(offered_to_leave, was_empty) && was_empty) throw Cancelled();
      if (was_empty) console().note("[Ctrl-C again leaves]");
      message.reset();
      continue;
    }
    if (!line) return message;
    message = message.value_or("") + *line;
    if (!message->ends_with('\\')) return message;
    message->back() = '\n';
  }
}

class ChatCommand final : public Command {
 public:
  void declare(Options& options) override { options_.declare(options); }

  int run() override {
    options_.keep_prefixes_between_commands(read_installed_config(options_.engine.model_root));
    const Tokenizer tokenizer = Tokenizer::load(metadata_folder(options_.engine.model_root));
    options_.engine.drafts.has_raw_text = false;
    // Before the model loads, since text may be pasted meanwhile.
    const auto editor = interactive_ ? std::make_unique<LineEditor>(kChatCommands) : nullptr;
    const std::unique_ptr<Engine> engine = open_engine(options_.engine);
    Generator generator(*engine);
    ChatRequest chat = options_.new_chat();
    options_.note_idle_filters(options_.sampling.for_chat(engine->config().sampling, false));
    if (interactive_) {
      console().note(engine->description());
      console().note(kHelp);
    }
    for (std::optional<std::string> message; (message = read_message(editor.get())) && *message != "/exit";) {
      if (*message == "/clear") {
        chat = options_.new_chat();
      } else if (*message == "/help") {
        console().note(kHelp);
      } else if (!message->empty()) {
        chat.messages.push_back({.role = Role::kUser, .content = *message});
        answer(tokenizer, *engine, generator, chat);
      }
    }
    return 0;
  }

 private:
  // Adds the reply to `chat`, or takes back a message that got none.
  void answer(const Tokenizer& tokenizer, const Engine& engine, Generator& generator, ChatRequest& chat) const {
    GenerationRequest request;
    ReplyPrinter printer(&tokenizer, &chat, false);
    Generation generation;
    try {
      const InterruptScope interrupts;
      const PassRecords no_records;
      PassReporter reporter(engine, printer, no_records);
      request = options_.request_for(chat, tokenizer, engine.config());
      request.expect_follow_up = true;
      generation = generator.generate(request, reporter);
    } catch (const Error& error) {
      printer.finish();
      // A person can try again without losing the conversation; a script needs the exit status.
      if (!interactive_) throw;
      console().error(error.what());
      chat.messages.pop_back();
      return;
    }
    printer.finish();
    if (options_.stats) print_stats(engine, generation);
    if (generation.finish_reason == FinishReason::kLength && generation.ids.size() == request.max_new_tokens) {
      console().note("[cut short by --max-new]");
    } else if (generation.finish_reason == FinishReason::kLength) {
      console().note(
          fmt::format("[cut short: {}]", explain_lack_of_room(engine, request.prompt.size() + generation.ids.size())));
    }
    if (generation.finish_reason == FinishReason::kInterrupted) {
      if (!interactive_) throw Cancelled();
      console().note(generation.ids.empty() ? "[interrupted; that message is forgotten]" : "[interrupted]");
      if (generation.ids.empty()) return chat.messages.pop_back();
    }
    chat.messages.push_back(printer.message());
  }

  GenerationOptions options_;
  bool interactive_ = ::isatty(STDIN_FILENO) == 1;
};

}  // namespace

std::unique_ptr<Command> make_chat_command() { return std::make_unique<ChatCommand>(); }

}  // namespace millrace
