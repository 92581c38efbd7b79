#include <unistd.h>

#include <utility>

#include "app/cli/chat_input.h"
#include "app/cli/chat_partner.h"
#include "app/cli/commands.h"
#include "app/cli/group_session.h"
#include "app/cli/prompt_input.h"
#include "app/terminal/console.h"
#include "base/disk_access.h"

namespace millrace {
namespace {

constexpr std::string_view kGreeting =
    "End a line with \\ to go on. Ctrl-C stops a reply, /help lists the commands, and Ctrl-D leaves.";
constexpr std::array<std::string_view, 8> kHelpLines = {
    "/file FILE adds a text file to your next message",
    "/image FILE adds a picture to your next message",
    "/undo takes back what you added, or else the last message and its reply",
    "/save [FILE] writes the conversation as Markdown",
    "/clear starts over, and keeps the system message",
    "/quit or /exit leaves, as Ctrl-D does",
    "End a line with \\ to go on. Ctrl-C stops a reply, and the arrow keys recall earlier messages.",
    "To send a word that begins with a slash, put a blank before it."};

// As on the page.
constexpr uint64_t kMaxAttachmentBytes = 8'000'000;
constexpr size_t kRecalledConversations = 20;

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

// The history has no file of its own, so a conversation that is deleted leaves nothing in it.
void recall_messages(WorkStore& store, const StoredConversation& current, LineEditor& editor) {
  const auto recall = [&](const StoredConversation& conversation) {
    for (const StoredMessage& message : conversation.messages) {
      if (message.role == Role::kUser) editor.remember(message.content);
    }
  };
  const std::vector<StoredItem> items = list_conversations(store);
  for (size_t index = std::min(items.size(), kRecalledConversations); index-- > 0;) {
    const std::optional<StoredConversation> earlier = load_as_stored(store, items[index].id);
    if (earlier && earlier->id != current.id) recall(*earlier);
  }
  recall(current);
}

class ChatCommand final : public GroupCommand {
 public:
  void declare(Options& options) override {
    options_.declare(options);
    declare_host_seconds(options);
    server_.declare(options);
    options.text("--resume", "ID", resumed_, "Reopen a conversation: last, or an id that millrace stored lists");
  }

  void check() const override {
    if (resumed_ && options_.state.writes_nothing())
      fail("with --state-limit 0 nothing is stored; drop it or --resume");
    server_.check(options_);
  }

  EngineOptions& engine_options() override { return options_.engine; }

  int lead() override {
    std::optional<ServerClient> server = server_.connect(options_);
    WorkStore& store = store_.emplace(options_.state.store());
    begin(resumed_ ? reopen(store, *resumed_) : StoredConversation());
    // Before the model loads, since text may be pasted meanwhile.
    const auto editor = interactive_ ? std::make_unique<LineEditor>(kChatCommands) : nullptr;
    if (editor) recall_messages(store, conversation_, *editor);
    const std::unique_ptr<ChatPartner> partner =
        server ? make_served_partner(std::move(*server)) : make_local_partner(options_, store);
    if (interactive_) {
      console().note(partner->description());
      console().note(kGreeting);
      show_history(conversation_);
    }
    if (!conversation_.messages.empty() && conversation_.messages.back().role == Role::kUser) answer(*partner);
    while (const std::optional<std::string> message = read_chat_message(editor.get())) {
      if (const std::optional<TypedCommand> command = as_chat_command(*message)) {
        if (command->argument.empty() && (command->name == "/exit" || command->name == "/quit")) break;
        obey(*command, *partner);
      } else if (!message->empty()) {
        next_.content = *message;
        conversation_.messages.push_back(std::exchange(next_, {}));
        answer(*partner);
      }
    }
    return 0;
  }

 private:
  void begin(StoredConversation conversation) {
    conversation_ = std::move(conversation);
    options_.join(conversation_);
    next_ = {};
    saved_to_.clear();
  }

  // A person can try again without losing the conversation; a script needs the exit status.
  void obey(const TypedCommand& command, ChatPartner& partner) try {
    const auto& [name, argument] = command;
    if (name == "/file" || name == "/image") return attach(command, partner);
    if (name == "/save") return write_transcript(argument);
    if (name != "/?" && std::ranges::count(kChatCommands, name) == 0) {
      return console().note(fmt::format(
          "[{} is no command, and was not sent; /help lists them, and a blank before it sends it]", quote(name)));
    }
    if (!argument.empty()) return console().note(fmt::format("[{} takes nothing after it, so nothing was done]", name));
    if (name == "/clear") return begin({.system = conversation_.system, .effort = conversation_.effort});
    if (name == "/undo") return undo();
    for (const std::string_view line : kHelpLines) console().note(line);
  } catch (const Error& error) {
    if (!interactive_) throw;
    console().error(error.what());
  }

  void attach(const TypedCommand& command, ChatPartner& partner) {
    const bool is_image = command.name == "/image";
    if (command.argument.empty())
      fail("no {} is named; type {} and then its file", is_image ? "picture" : "text", command.name);
    const std::filesystem::path path = typed_path(command.argument);
    if (is_image) {
      next_.images.push_back(partner.read_image(path));
    } else {
      std::string text = read_text_file(path, kMaxAttachmentBytes);
      if (text.find('\0') != std::string::npos) fail("{} is not text; for a picture, use /image", quote_path(path));
      next_.attachments.push_back({path.filename(), as_prompt(std::move(text), quote_path(path))});
    }
    console().note(fmt::format("[{} goes with your next message]", quote(path.filename().native())));
  }

  void undo() {
    if (!next_.attachments.empty() || !next_.images.empty()) {
      next_ = {};
      return console().note("[no file goes with your next message now]");
    }
    std::vector<StoredMessage>& messages = conversation_.messages;
    while (!messages.empty() && messages.back().role != Role::kUser) messages.pop_back();
    if (messages.empty()) return console().note("[there is nothing to take back]");
    console().note(fmt::format("[{} and its reply are taken back]", quote(messages.back().content)));
    forget_last_message();
  }

  // It replaces only its own earlier transcript of this conversation.
  void write_transcript(std::string_view typed) {
    if (conversation_.messages.empty()) return console().note("[there is nothing to save yet]");
    std::filesystem::path path = saved_to_.empty() ? conversation_.id + ".md" : saved_to_.native();
    if (!typed.empty()) path = typed_path(typed);
    path = std::filesystem::absolute(path);
    if (!is_absent(path) && (path != saved_to_ || writing_stamp(path) != saved_stamp_))
      fail("{} exists, and is left as it is; give /save another name", quote_path(path));
    system_disk().replace(path, conversation_.markdown());
    saved_to_ = path;
    saved_stamp_ = writing_stamp(path);
    console().note(fmt::format("[saved as {}]", quote_path(path)));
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
  void answer(ChatPartner& partner) {
    ChatTurn turn;
    try {
      turn = partner.answer(conversation_, [this] { save(); });
    } catch (const Error& error) {
      if (!interactive_) throw;
      console().error(error.what());
      return forget_last_message();
    }
    if (!turn.cut_note.empty()) console().note(turn.cut_note);
    if (turn.is_interrupted) {
      if (!interactive_ && turn.record) turn.record->record().drop();
      if (!interactive_) throw Cancelled();
      console().note(turn.has_tokens ? "[interrupted]" : "[interrupted; that message is forgotten]");
      if (!turn.has_tokens) return forget_last_message();
    }
    conversation_.messages.push_back({Role::kAssistant, turn.reply.content, turn.reply.reasoning});
    save();
    if (turn.record) turn.record->record().erase();
  }

  GenerationOptions options_;
  ServerChoice server_;
  std::optional<std::string> resumed_;
  std::optional<WorkStore> store_;
  StoredConversation conversation_;
  StoredMessage next_;  // With the files that were added to it.
  std::filesystem::path saved_to_;
  uint64_t saved_stamp_ = 0;
  bool interactive_ = ::isatty(STDIN_FILENO) == 1;
};

}  // namespace

std::unique_ptr<Command> make_chat_command() { return std::make_unique<ChatCommand>(); }

}  // namespace millrace
