#include <editline/readline.h>
#include <unistd.h>

#include <clocale>
#include <cstdlib>

#include "cli/commands.h"
#include "cli/console.h"
#include "cli/generation_options.h"
#include "cli/interrupt.h"
#include "cli/pass_reporter.h"
#include "cli/prompt_input.h"

namespace millrace {
namespace {

// A terminal's own line editing would silently cut a line at 4,095 bytes.
std::optional<std::string> read_edited_line(const char* prompt) {
  const std::unique_ptr<char, decltype(&std::free)> line(::readline(prompt), &std::free);
  if (!line) return std::nullopt;
  ::add_history(line.get());
  return line.get();
}

std::optional<std::string> read_piped_line() {
  std::string line;
  int character = 0;
  while ((character = std::getchar()) != EOF && character != '\n') {
    if (line.size() == kMaxPromptInputBytes)
      fail("a line is longer than the limit of {}; shorten it", format_bytes(kMaxPromptInputBytes));
    line += static_cast<char>(character);
  }
  if (character == EOF && line.empty()) return std::nullopt;
  if (line.starts_with("\xef\xbb\xbf")) line.erase(0, 3);
  if (line.ends_with('\r')) line.pop_back();
  return line;
}

class ChatCommand final : public Command {
 public:
  void declare(Options& options) override { options_.declare(options); }

  int run() override {
    read_config(options_.engine.model_root);  // Its errors say best what is wrong with a folder.
    const Tokenizer tokenizer = Tokenizer::load(options_.engine.model_root);
    const std::unique_ptr<Engine> engine = open_engine(options_.engine);
    Generator generator(*engine);
    ChatRequest chat = options_.new_chat();
    if (interactive_) {
      std::setlocale(LC_CTYPE, "");
      rl_outstream = stderr;
      console().note(engine->description());
      console().note("End a line with \\ to go on. Ctrl-C stops a reply, /clear starts over, /exit or Ctrl-D leaves.");
    }
    for (std::optional<std::string> message; (message = read_message()) && *message != "/exit";) {
      if (*message == "/clear") {
        chat = options_.new_chat();
      } else if (!message->empty()) {
        chat.messages.push_back({.role = Role::kUser, .content = *message});
        answer(tokenizer, *engine, generator, chat);
      }
    }
    return 0;
  }

 private:
  std::optional<std::string> read_message() const {
    std::optional<std::string> message;
    while (const auto line = interactive_ ? read_edited_line(message ? "  " : "> ") : read_piped_line()) {
      message = message.value_or("") + *line;
      if (!message->ends_with('\\')) break;
      message->back() = '\n';
    }
    return message;
  }

  // Adds the reply to `chat`, or takes back a message that got none.
  void answer(const Tokenizer& tokenizer, const Engine& engine, Generator& generator, ChatRequest& chat) const {
    const ChatMarkers markers = ChatMarkers::of(tokenizer);
    GenerationRequest request{.sampling = options_.sampling,
                              .stop_tokens = {markers.end_of_message, markers.end_of_sequence},
                              .expect_follow_up = true};
    request.max_new_tokens = options_.max_new_tokens.value_or(request.max_new_tokens);
    ReplyPrinter printer(tokenizer, &chat, false);
    Generation generation;
    try {
      const InterruptScope interrupts;
      const PassRecords no_records;
      PassReporter reporter(engine, printer, no_records);
      request.prompt = encode_chat(tokenizer, chat);
      generation = generator.generate(request, reporter);
    } catch (const Error& error) {
      // A person can try again without losing the conversation; a script needs the exit status.
      if (!interactive_) throw;
      console().error(error.what());
      chat.messages.pop_back();
      return;
    }
    printer.finish();
    if (options_.stats) print_stats(engine, request.prompt.size(), generation);
    if (generation.finish_reason == FinishReason::kLength) console().note("[cut short by --max-new or a full context]");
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
