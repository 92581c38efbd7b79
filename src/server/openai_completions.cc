// POST /v1/completions
#include <algorithm>

#include "server/openai_common.h"

namespace millrace {
namespace {

// Raw text seldom comes to a stop token.
constexpr size_t kDefaultTokens = 256;

class OpenAiCompletions final : public ChoicesProtocol {
 public:
  explicit OpenAiCompletions(const ServedModel& model) : ChoicesProtocol(model, "cmpl-", "text_completion") {}

  Ask read(const Field& body) override {
    Ask ask = read_shared(body);
    if (!body["suffix"].text().empty()) millrace::fail("suffix is not supported; leave it out");
    if (body["best_of"].count(1) > ask.choices_per_prompt) millrace::fail("best_of is not supported; use n");
    ask.max_tokens = ask.max_tokens.value_or(kDefaultTokens);
    const Field logprobs = body["logprobs"];
    if (!logprobs.is(Json::Type::kBoolean)) ask.top_logprobs = logprobs.count(0, kMaxTopLogprobs);
    if (logprobs.is(Json::Type::kBoolean) && logprobs.flag_or(false)) ask.top_logprobs = 0;
    echoes_ = body["echo"].flag_or(false);
    ask.scores_prompt = echoes_ && ask.top_logprobs;

    const Field prompt = body["prompt"].required();
    const std::vector<Json>& items = prompt.value().items;
    const bool is_list = !items.empty() && items.front().type != Json::Type::kNumber;
    if (is_list && items.size() * ask.choices_per_prompt > kMaxChoices)
      millrace::fail("the prompts times n are more than {} choices; send fewer at once", kMaxChoices);
    for (const Field& each : is_list ? prompt.items() : std::vector{prompt}) ask.prompts.push_back({read_prompt(each)});
    offsets_.resize(ask.choices());
    return ask;
  }

  std::string whole(const Job& job) override {
    Object choices = Object::array();
    for (const Choice& choice : job.choices()) {
      choices.push_back(piece(job, choices.size(), choice.message.content, choice.scores));
      choices.back()["finish_reason"] = finish_reason(choice.ending);
    }
    return answer("text_completion", choices, job);
  }

  std::string begin(const Job& /*job*/) override { return ""; }

  std::string add(const Job& job, const Delta& delta) override {
    return chunk(piece(job, delta.choice, delta.event.text, delta.scores));
  }

 private:
  std::vector<TokenId> read_prompt(const Field& prompt) const {
    if (prompt.is(Json::Type::kString)) return model_.tokenizer.encode(prompt.text(), false);
    return read_token_ids(prompt, model_.vocab_size);
  }

  Object empty_choice(const Job* ends, size_t index) override {
    if (ends != nullptr) return piece(*ends, index, "", {});
    return {{"index", index}, {"text", ""}, {"logprobs", nullptr}, {"finish_reason", nullptr}};
  }

  std::string text_of(std::vector<TokenId> ids) const {
    std::erase_if(ids, [&](TokenId id) { return id >= model_.tokenizer.vocab_size(); });
    return model_.tokenizer.decode(ids);
  }

  // A choice's first piece has the echo.
  Object piece(const Job& job, size_t index, const std::string& text, std::span<const ScoredToken> scores) {
    const std::vector<TokenId>& prompt = job.ask().prompt_of(index).ids;
    const bool has_echo = echoes_ && !offsets_[index];
    size_t offset = offsets_[index].value_or(0);
    Object logprobs = {{"tokens", Object::array()},
                       {"token_logprobs", Object::array()},
                       {"top_logprobs", Object::array()},
                       {"text_offset", Object::array()}};
    const auto add_token = [&](TokenId token, const Object& value, const Object& alternatives) {
      logprobs["tokens"].push_back(spell_token(model_.tokenizer, token));
      logprobs["token_logprobs"].push_back(value);
      logprobs["top_logprobs"].push_back(alternatives);
      logprobs["text_offset"].push_back(offset);
      const std::string_view bytes = bytes_or_none(model_.tokenizer, token);
      offset += std::count_if(bytes.begin(), bytes.end(), [](char byte) { return (byte & 0xc0) != 0x80; });
    };
    if (has_echo) add_token(prompt.front(), nullptr, nullptr);
    for (const ScoredToken& scored : scores) {
      Object alternatives = Object::object();
      for (const Logprob& each : scored.likeliest) alternatives[spell_token(model_.tokenizer, each.token)] = each.value;
      alternatives[spell_token(model_.tokenizer, scored.chosen.token)] = scored.chosen.value;
      add_token(scored.chosen.token, scored.chosen.value, alternatives);
    }
    offsets_[index] = offset;
    return {{"index", index},
            {"text", has_echo ? text_of(prompt) + text : text},
            {"logprobs", job.ask().top_logprobs ? logprobs : Object()},
            {"finish_reason", nullptr}};
  }

  bool echoes_ = false;
  std::vector<std::optional<size_t>> offsets_;  // The characters of each choice so far, once it has begun.
};

}  // namespace

std::unique_ptr<Protocol> make_openai_completions(const ServedModel& model) {
  return std::make_unique<OpenAiCompletions>(model);
}

}  // namespace millrace
