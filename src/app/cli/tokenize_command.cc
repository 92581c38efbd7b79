#include <fmt/ranges.h>
#include <unistd.h>

#include "app/cli/commands.h"
#include "app/cli/console.h"
#include "app/cli/generation_options.h"
#include "app/cli/line_editor.h"
#include "app/cli/long_work.h"
#include "app/cli/prompt_input.h"
#include "base/file.h"
#include "engine/text/chat_request.h"
#include "storage/checkpoint/model_folder.h"

namespace millrace {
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
        chat_ ? encode_chat(tokenizer, parse_chat_request(input)) : tokenizer.encode(input, special_);
    console().print(fmt::format("[{}]\n", fmt::join(ids, ",")));
    return 0;
  }

 private:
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
