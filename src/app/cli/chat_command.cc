#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <utility>

#include "app/cli/command_line.h"
#include "app/cli/console.h"
#include "app/cli/generation_options.h"
#include "app/cli/group_session.h"
#include "app/cli/image_input.h"
#include "app/cli/line_editor.h"
#include "app/cli/prompt_input.h"
#include "app/cli/reply_printer.h"
#include "app/cli/stats_report.h"
#include "base/units.h"
#include "engine/replies/conversation.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/inventory/recovery.h"

namespace millrace {
namespace {

constexpr std::string_view kHelp =
    "End a line with \\ to go on. Ctrl-C stops a reply, /image FILE adds a picture to the next message, /clear starts "
    "over, /exit or Ctrl-D leaves.";

constexpr std::array<std::string_view, 4> kChatCommands = {"/clear", "/exit", "/help", "/image"};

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

StoredConversation reopen(WorkStore& store, const std::string& name) {
  const std::vector<StoredItem> all = list_conversations(store);
  const bool wants_last = lower_case(name) == "last";
  if (wants_last && all.empty()) fail("no conversation is stored; begin one without --resume");
  std::optional<StoredConversation> conversation = load_conversation(store, wants_last ? all.front().id : name);
  if (!conversation) fail("no conversation {} is stored; millrace stored lists them", quote(name));
  if (!conversation->pending.empty())
    fail("the server's page has a reply under way in that conversation; let it end, or stop it there");
  return std::move(*conversation);
}

void show_history(const StoredConversation& conversation) {
  for (const StoredMessage& message : conversation.messages) {
    for (const StoredImage& image : message.images) console().print_aside(fmt::format("[{}]\n", quote(image.name)));
    console().print_aside((message.role == Role::kUser ? "> " : "") + message.content);
    console().end_line();
  }
}

class ChatCommand final : public GroupCommand {
 public:
  void declare(Options& options) override {
    options_.declare(options);
    declare_host_seconds(options);
    options.text("--resume", "ID", resumed_, "Reopen a conversation: last, or an id that millrace stored lists");
  }

  void check() const override {
    if (resumed_ && options_.state.writes_nothing())
      fail("with --state-limit 0 nothing is stored; drop it or --resume");
  }

  EngineOptions& engine_options() override { return options_.engine; }

  int lead() override {
    options_.keep_prefixes_between_commands(read_installed_config(options_.engine.model_root));
    const Tokenizer tokenizer = Tokenizer::load(metadata_folder(options_.engine.model_root));
    grammars_ = std::make_shared<GrammarLibrary>(tokenizer);
    images_.emplace(options_.engine.model_root, options_.engine.memory_bytes);
    options_.engine.drafts.has_raw_text = false;
    WorkStore& store = store_.emplace(options_.state.store());
    begin(resumed_ ? reopen(store, *resumed_) : StoredConversation());
    // Before the model loads, since text may be pasted meanwhile.
    const auto editor = interactive_ ? std::make_unique<LineEditor>(kChatCommands) : nullptr;
    const std::unique_ptr<Engine> engine = open_engine(options_.engine);
    Generator generator(*engine);
    options_.note_idle_filters(options_.sampling.for_chat(engine->config().sampling, false));
    if (interactive_) {
      console().note(engine->description());
      console().note(kHelp);
      show_history(conversation_);
    }
    if (!conversation_.messages.empty() && conversation_.messages.back().role == Role::kUser)
      answer(tokenizer, *engine, generator);
    for (std::optional<std::string> message; (message = read_message(editor.get())) && *message != "/exit";) {
      if (*message == "/clear") {
        begin({.system = conversation_.system, .effort = conversation_.effort});
      } else if (*message == "/help") {
        console().note(kHelp);
      } else if (*message == "/image" || message->starts_with("/image ")) {
        attach_image(trimmed(std::string_view(*message).substr(std::strlen("/image"))));
      } else if (!message->empty()) {
        conversation_.messages.push_back(
            {.role = Role::kUser, .content = *message, .images = std::exchange(attached_, {})});
        answer(tokenizer, *engine, generator);
      }
    }
    return 0;
  }

 private:
  // The options win over what it was stored with.
  void begin(StoredConversation conversation) {
    conversation_ = std::move(conversation);
    attached_.clear();
    if (options_.system) conversation_.system = *options_.system;
    if (options_.reasoning_effort) conversation_.effort = *options_.reasoning_effort;
    const auto join = [](auto& given, auto& stored) { stored = given = given ? given : stored; };
    join(options_.sampling.temperature, conversation_.sampling.temperature);
    join(options_.sampling.top_k, conversation_.sampling.top_k);
    join(options_.sampling.top_p, conversation_.sampling.top_p);
    join(options_.sampling.min_p, conversation_.sampling.min_p);
    join(options_.sampling.seed, conversation_.sampling.seed);
    join(options_.json_schema, conversation_.json_schema);
    join(options_.max_new_tokens, conversation_.max_tokens);
    join(options_.thinking_budget_tokens, conversation_.thinking_budget_tokens);
  }

  void attach_image(std::string_view path) try {
    attached_.push_back(images_->read_typed(path));
    console().note(fmt::format("[{} goes with your next message]", quote(attached_.back().name)));
  } catch (const Error& error) {
    if (!interactive_) throw;
    console().error(error.what());
  }

  void save() {
    if (save_conversation(*store_, conversation_)) return;
    console().note("[that conversation was changed elsewhere, so this one is stored apart from it]");
    conversation_.id = random_id(kConversationKind);
    conversation_.revision = 0;
    save_conversation(*store_, conversation_);
  }

  void forget_last_message() {
    conversation_.messages.pop_back();
    if (conversation_.revision > 0) save();
  }

  // Adds the reply to the conversation, or takes back a message that got none.
  void answer(const Tokenizer& tokenizer, const Engine& engine, Generator& generator) {
    ChatRequest chat = conversation_.chat();
    GenerationRequest request;
    ReplyPrinter printer(&tokenizer, &chat, false);
    PassRecords records;
    Generation generation;
    try {
      const InterruptScope interrupts;
      images_->read_into(chat, engine.config().max_positions);
      request = options_.request_for(chat, grammars_, engine.config());
      save();
      request.expect_follow_up = true;
      request.keeping = store_->keeping_with(conversation_.id);
      records.reply = std::make_unique<ResumableReply>(*store_, engine, request, options_);
      records.reply->record().belong_to(conversation_.id);
      generation = PassReporter(engine, printer, records).generate(generator, request);
    } catch (const Error& error) {
      printer.finish();
      // A person can try again without losing the conversation; a script needs the exit status.
      if (!interactive_) throw;
      console().error(error.what());
      return forget_last_message();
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
      if (!interactive_) {
        records.reply->record().drop();
        throw Cancelled();
      }
      console().note(generation.ids.empty() ? "[interrupted; that message is forgotten]" : "[interrupted]");
      if (generation.ids.empty()) return forget_last_message();
    }
    conversation_.messages.push_back({Role::kAssistant, printer.message().content, printer.message().reasoning});
    save();
    records.reply->record().erase();
  }

  GenerationOptions options_;
  std::optional<std::string> resumed_;
  std::shared_ptr<GrammarLibrary> grammars_;
  std::optional<WorkStore> store_;
  std::optional<ImageInput> images_;
  std::vector<StoredImage> attached_;
  StoredConversation conversation_;
  bool interactive_ = ::isatty(STDIN_FILENO) == 1;
};

}  // namespace

std::unique_ptr<Command> make_chat_command() { return std::make_unique<ChatCommand>(); }

}  // namespace millrace
