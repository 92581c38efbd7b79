// POST /v1/completions
#include <algorithm>
#include <utility>

#include "app/server/openai_common.h"

namespace millrace {
namespace {

// Raw text seldom comes to a stop token.
constexpr size_t kDefaultTokens = 256;

class OpenAiCompletions final : public ChoicesProtocol {
 public:
  explicit OpenAiCompletions(const ServedModel& model) : ChoicesProtocol(model, "cmpl-", "text_completion") {}

  ApiRequest read(const Field& body) override {
    ApiRequest api_request = read_shared(body);
    if (!body["suffix"].text().empty()) millrace::fail("suffix is not supported; leave it out");
    if (body["best_of"].count(1) > api_request.choices_per_prompt) millrace::fail("best_of is not supported; use n");
    api_request.max_tokens = api_request.max_tokens.value_or(kDefaultTokens);
    const Field logprobs = body["logprobs"];
    if (!logprobs.is(Json::Type::kBoolean)) api_request.top_logprobs = logprobs.count(0, kMaxTopLogprobs);
    if (logprobs.is(Json::Type::kBoolean) && logprobs.flag_or(false)) api_request.top_logprobs = 0;
    echoes_ = body["echo"].flag_or(false);
    api_request.scores_prompt = echoes_ && api_request.top_logprobs;

    const Field prompt = body["prompt"].required();
    const std::vector<Json>& items = prompt.value().items;
    const bool is_list = !items.empty() && items.front().type != Json::Type::kNumber;
    if (is_list && items.size() * api_request.choices_per_prompt > kMaxChoices)
      millrace::fail("the prompts times n are more than {} choices; send fewer at once", kMaxChoices);
    for (const Field& each : is_list ? prompt.items() : std::vector{prompt})
      api_request.prompts.push_back({read_prompt(each)});
    offsets_.resize(api_request.choices());
    return api_request;
  }

  void whole(const Job& job, AnswerWriter& out) override {
    answer("text_completion", job, out, [&](size_t index) {
      const Choice& choice = job.choices()[index];
      write_piece(job, index, choice.message.content, choice.scores, finish_reason(choice.ending), out);
    });
  }

  void begin(const Job& /*job*/, AnswerWriter& /*out*/) override {}

  void add(const Job& job, const Delta& delta, AnswerWriter& out) override {
    chunk(out, [&] { write_piece(job, delta.choice, delta.event.text, delta.scores, nullptr, out); });
  }

 private:
  enum Gap : size_t { kText, kTokens, kValues, kAlternatives, kOffsets };

  std::vector<TokenId> read_prompt(const Field& prompt) const {
    std::vector<TokenId> ids = prompt.is(Json::Type::kString)
                                   ? model_.tokenizer.encode(prompt.text(), false, model_.context_tokens)
                                   : read_token_ids(prompt, model_.vocab_size);
    ids.shrink_to_fit();
    return ids;
  }

  Object empty_choice(size_t index) const override {
    return {{"index", index}, {"text", ""}, {"logprobs", nullptr}, {"finish_reason", nullptr}};
  }

  void write_ending(const Job& job, size_t index, AnswerWriter& out) override {
    write_piece(job, index, "", {}, finish_reason(job.choices()[index].ending), out);
  }

  Object alternatives_of(const ScoredToken& scored) const {
    Object alternatives = Object::object();
    for (const Logprob& each : scored.likeliest) alternatives[spell_token(model_.tokenizer, each.token)] = each.value;
    alternatives[spell_token(model_.tokenizer, scored.chosen.token)] = scored.chosen.value;
    return alternatives;
  }

  // A token's entry in one of the four lists. A prompt's first token is not `scored`.
  Object entry(size_t list, TokenId token, const ScoredToken* scored, size_t& offset) const {
    if (list == kTokens) return spell_token(model_.tokenizer, token);
    if (list == kOffsets) {
      const std::string_view bytes = bytes_or_none(model_.tokenizer, token);
      const auto begins_character = [](char byte) { return (byte & 0xc0) != 0x80; };
      return std::exchange(offset, offset + std::count_if(bytes.begin(), bytes.end(), begins_character));
    }
    if (scored == nullptr) return nullptr;
    return list == kValues ? Object(scored->chosen.value) : alternatives_of(*scored);
  }

  // A choice's first piece has the echo.
  void write_piece(const Job& job, size_t index, std::string_view text, std::span<const ScoredToken> scores,
                   const Object& reason, AnswerWriter& out) {
    std::span<const TokenId> echo;
    if (echoes_ && !offsets_[index]) echo = job.api_request().prompt_of(index).ids;
    size_t offset = offsets_[index].value_or(0);
    const Object logprobs = {{"tokens", AnswerWriter::gap(kTokens)},
                             {"token_logprobs", AnswerWriter::gap(kValues)},
                             {"top_logprobs", AnswerWriter::gap(kAlternatives)},
                             {"text_offset", AnswerWriter::gap(kOffsets)}};
    const auto fill = [&](size_t gap) {
      if (gap == kText) return out.decoded(model_.tokenizer, echo, text);
      const size_t unscored = echo.empty() ? 0 : 1;
      out.list(unscored + scores.size(), [&](size_t place) {
        const ScoredToken* scored = place < unscored ? nullptr : &scores[place - unscored];
        out.value(entry(gap, scored != nullptr ? scored->chosen.token : echo.front(), scored, offset));
      });
    };
    out.value({{"index", index},
               {"text", AnswerWriter::gap(kText)},
               {"logprobs", job.api_request().top_logprobs ? logprobs : Object()},
               {"finish_reason", reason}},
              fill);
    offsets_[index] = offset;
  }

  bool echoes_ = false;
  std::vector<std::optional<size_t>> offsets_;  // The characters of each choice so far, once it has begun.
};

}  // namespace

std::unique_ptr<Protocol> make_openai_completions(const ServedModel& model) {
  return std::make_unique<OpenAiCompletions>(model);
}

}  // namespace millrace
