// millrace synth and millrace tokenize.

#include <fmt/ranges.h>
#include <unistd.h>
#include <limits>

#include "app/cli/commands.h"
#include "app/cli/generation_options.h"
#include "app/cli/image_input.h"
#include "app/cli/prompt_input.h"
#include "app/terminal/console.h"
#include "app/terminal/line_editor.h"
#include "base/file.h"
#include "engine/text/chat_request.h"
#include "measure/synth/synth.h"
#include "storage/checkpoint/model_folder.h"

namespace millrace {
namespace {

class SynthCommand final : public Command {
 public:
  void declare(Options& options) override {
    // The checkpoint layer knows the real limits, and names them.
    constexpr uint64_t kAny = std::numeric_limits<uint32_t>::max();
    options.text("--out", "DIR", folder_, "A new or empty folder", Options::Count::kRequired);
    options.whole("--layers", layers_, 1, kAny, "Layers (the release has 93)", Options::Count::kRequired);
    options.whole("--experts", experts_, 1, kAny, "Routed experts in a layer (the release has 896)",
                  Options::Count::kRequired);
    options.whole("--vocab", vocab_size_, 1, kAny, "Vocabulary size, at least 512 (default: the release's)");
    options.whole("--seed", synth_.seed, 0, std::numeric_limits<uint64_t>::max(), "Chooses the weights (default: 0)");
    options.flag("--sparse", synth_.sparse, "Leave the tensors as holes, which cost no disk and read as zeros");
    options.text("--widths-from", "DIR", widths_root_,
                 "Take the widths from this folder's config.json, not the release's");
    options.option("--model", "NAME", "The release: k3 (the default) or k3.1-pro",
                   [this](const std::string& name) { family_ = parse_model_family(name); });
    options.flag("--vision", synth_.adds_tower, "Add a vision tower of the released size, which is 0.9 GB");
  }

  void check() const override {
    if (family_ && widths_root_) fail("--model does not go with --widths-from");
  }

  int run() override {
    const ModelConfig base =
        widths_root_ ? read_config(*widths_root_) : released_config(family_.value_or(ModelFamily::kK3));
    synth_.config = resized_config(base, layers_, experts_, vocab_size_.value_or(base.vocab_size));
    const InterruptScope interrupts;
    synthesize_checkpoint(folder_, synth_, byte_progress("writing"));
    console().note(
        fmt::format("wrote a checkpoint of {} to {}", synth_.sparse ? "zeros" : "random weights", quote_path(folder_)));
    return 0;
  }

 private:
  std::filesystem::path folder_;
  size_t layers_ = 0;
  size_t experts_ = 0;
  std::optional<size_t> vocab_size_;
  std::optional<std::filesystem::path> widths_root_;
  std::optional<ModelFamily> family_;
  SynthOptions synth_;
};

}  // namespace

std::unique_ptr<Command> make_synth_command() { return std::make_unique<SynthCommand>(); }

namespace {

class TokenizeCommand final : public Command {
 public:
  void declare(Options& options) override {
    declare_model_root(options, model_root_);
    options.flag("--special", special_, "Read spellings such as <|open|> as special tokens");
    options.flag("--chat", chat_, "Read an OpenAI chat request body");
  }

  void check() const override {
    if (special_ && chat_) fail("a chat message always stays text; drop --special");
  }

  int run() override {
    const Tokenizer tokenizer = Tokenizer::load(metadata_folder(model_root_));
    const std::string input = read_input();
    const LongWork encoding;
    const std::vector<TokenId> ids =
        chat_ ? chat_ids(tokenizer, parse_chat_request(input)) : tokenizer.encode(input, special_);
    console().print(fmt::format("[{}]\n", fmt::join(ids, ",")));
    return 0;
  }

 private:
  std::vector<TokenId> chat_ids(const Tokenizer& tokenizer, ChatRequest chat) const {
    ImageInput(model_root_, std::nullopt).read_into(chat, kMaxPositions);
    if (family_in(model_root_) == ModelFamily::kK31Pro) join_text_parts(chat);
    const ChatPrompt prompt = encode_marked_chat(tokenizer, chat);
    return unexpanded_ids({prompt.ids, prompt.images});
  }

  std::string read_input() const {
    if (::isatty(STDIN_FILENO) == 1) return read_typed_text("type the input, then Ctrl-D");
    return chat_ ? read_standard_input(kMaxChatRequestBytes) : read_raw_standard_input(kMaxPromptInputBytes);
  }

  std::filesystem::path model_root_;
  bool special_ = false;
  bool chat_ = false;
};

}  // namespace

std::unique_ptr<Command> make_tokenize_command() { return std::make_unique<TokenizeCommand>(); }

}  // namespace millrace
