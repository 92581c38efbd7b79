#include "app/cli/chat_partner.h"

#include "app/cli/image_input.h"
#include "app/cli/stats_report.h"
#include "app/terminal/console.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/inventory/recovery.h"

namespace millrace {
namespace {

constexpr std::string_view kCutByOption = "[cut short by --max-new]";

class LocalPartner final : public ChatPartner {
 public:
  LocalPartner(const GenerationOptions& options, WorkStore& store)
      : options_(options),
        store_(store),
        tokenizer_(Tokenizer::load(metadata_folder(options.engine.model_root))),
        images_(options.engine.model_root, options.engine.memory_bytes),
        engine_(open_engine(options.engine)) {
    options.note_idle_filters(options.sampling.for_chat(engine_->config().sampling, false));
  }

  std::string description() const override { return engine_->description(); }

  StoredImage read_image(const std::filesystem::path& path) override {
    return store_image(path, images_.read_files({&path, 1}).front()->file);
  }

  ChatTurn answer(const StoredConversation& conversation, const std::function<void()>& save) override {
    ChatRequest chat = conversation.chat();
    ReplyPrinter printer(&tokenizer_, &chat, false);
    GenerationRequest request;
    PassRecords records;
    Generation generation;
    try {
      const InterruptScope interrupts;
      images_.read_into(chat, engine_->config().max_positions);
      request = options_.request_for(chat, grammars_, engine_->config());
      save();
      request.expect_follow_up = true;
      request.keeping = store_.keeping_with(conversation.id);
      records.reply = std::make_unique<ResumableReply>(store_, *engine_, request, options_);
      records.reply->record().belong_to(conversation.id);
      generation = PassReporter(*engine_, printer, records).generate(generator_, request);
    } catch (const Error&) {
      printer.finish();
      throw;
    }
    printer.finish();
    if (options_.stats) print_stats(*engine_, generation);
    return {printer.message(), generation.finish_reason == FinishReason::kInterrupted, !generation.ids.empty(),
            cut_note(request, generation), std::move(records.reply)};
  }

 private:
  std::string cut_note(const GenerationRequest& request, const Generation& generation) const {
    if (generation.finish_reason != FinishReason::kLength) return "";
    if (generation.ids.size() == request.max_new_tokens) return std::string(kCutByOption);
    return fmt::format("[cut short: {}]",
                       explain_lack_of_room(*engine_, request.prompt.size() + generation.ids.size()));
  }

  const GenerationOptions& options_;
  WorkStore& store_;
  Tokenizer tokenizer_;
  std::shared_ptr<GrammarLibrary> grammars_ = std::make_shared<GrammarLibrary>(tokenizer_);
  ImageInput images_;
  std::unique_ptr<Engine> engine_;
  Generator generator_{*engine_};
};

class ServedPartner final : public ChatPartner {
 public:
  explicit ServedPartner(ServerClient server) : server_(std::move(server)) {}

  std::string description() const override { return server_.description(); }
  StoredImage read_image(const std::filesystem::path& path) override { return store_image(path); }

  ChatTurn answer(const StoredConversation& conversation, const std::function<void()>& save) override {
    save();
    const ServedReply served = server_.answer(conversation);
    ChatTurn turn{served.message, served.finish_reason == FinishReason::kInterrupted,
                  !served.message.content.empty() || !served.message.reasoning.empty()};
    if (served.finish_reason == FinishReason::kLength)
      turn.cut_note = served.tokens == conversation.max_tokens ? kCutByOption : "[cut short by the server's limits]";
    return turn;
  }

 private:
  ServerClient server_;
};

}  // namespace

std::unique_ptr<ChatPartner> make_local_partner(GenerationOptions& options, WorkStore& store) {
  options.keep_prefixes_between_commands(read_installed_config(options.engine.model_root));
  options.engine.drafts.has_raw_text = false;
  mention_running_server(options);
  return std::make_unique<LocalPartner>(options, store);
}

std::unique_ptr<ChatPartner> make_served_partner(ServerClient server) {
  return std::make_unique<ServedPartner>(std::move(server));
}

}  // namespace millrace
