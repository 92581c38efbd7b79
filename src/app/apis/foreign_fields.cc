#include "app/apis/foreign_fields.h"

#include <algorithm>
#include <map>

#include "base/error.h"

namespace millrace {
namespace {

struct ForeignField {
  std::vector<double> idle_numbers;  // False, an empty text and an empty list or object are always idle.
  const char* remedy = "leave it out";
};

const std::map<std::string_view, ForeignField>& foreign_fields() {
  constexpr const char* kSampling = "use temperature, top_k, top_p, min_p or a penalty";
  constexpr const char* kFormat = "give a JSON schema as the format";
  constexpr const char* kTools = "send tools that the client runs";
  static const std::map<std::string_view, ForeignField> fields = {
      // OpenAI's and Anthropic's.
      {"audio", {{}, "ask for text only"}},
      {"container", {{}, kTools}},
      {"functions", {{}, "send them as tools"}},
      {"mcp_servers", {{}, kTools}},
      {"suffix", {}},

      // Those of llama.cpp and Ollama.
      {"adaptive_target", {{-1}, kSampling}},
      {"dry_multiplier", {{0}, kSampling}},
      {"dynatemp_range", {{0}, kSampling}},
      {"grammar", {{}, kFormat}},
      {"ignore_eos", {}},
      {"lora", {}},
      {"mirostat", {{0}, kSampling}},
      {"n_indent", {{0}}},
      {"n_probs", {{0}, "use logprobs"}},
      {"t_max_predict_ms", {{0, -1}, "limit the tokens"}},
      {"template", {}},
      {"tfs_z", {{1}, kSampling}},
      {"top_n_sigma", {{-1, 0}, kSampling}},
      {"typ_p", {{1}, kSampling}},
      {"typical_p", {{1}, kSampling}},
      {"xtc_probability", {{0}, kSampling}},
      // Those of vLLM.
      {"allowed_token_ids", {{}, "use logit_bias"}},
      {"bad_words", {{}, "use logit_bias"}},
      {"chat_template", {}},
      {"documents", {{}, "put them in a message"}},
      {"guided_choice", {{}, kFormat}},
      {"guided_grammar", {{}, kFormat}},
      {"guided_regex", {{}, kFormat}},
      {"include_stop_str_in_output", {}},
      {"length_penalty", {{1}}},
      {"logits_processors", {}},
      {"min_tokens", {{0}}},
      {"prompt_embeds", {}},
      {"prompt_logprobs", {{}, "use echo and logprobs in /v1/completions"}},
      {"return_token_ids", {}},
      {"return_tokens_as_token_ids", {}},
      {"stop_token_ids", {{}, "use stop"}},
      {"structural_tag", {{}, kFormat}},
      {"top_a", {{0}, kSampling}},
      {"truncate_prompt_tokens", {{}, "shorten the prompt yourself"}},
      {"use_beam_search", {{}, kSampling}}};
  return fields;
}

bool is_idle(const Json& value, const ForeignField& field) {
  if (value.type == Json::Type::kNumber)
    return std::ranges::count(field.idle_numbers, std::strtod(value.text.c_str(), nullptr)) > 0;
  return value.items.empty() && (value.text.empty() || (value.type == Json::Type::kBoolean && value.text == "false"));
}

}  // namespace

void refuse_foreign_fields(const Field& fields) {
  const Json& object = fields.value();
  for (size_t index = 0; index < object.keys.size(); ++index) {
    const auto known = foreign_fields().find(object.keys[index]);
    if (known != foreign_fields().end() && !is_idle(object.items[index], known->second))
      fail("{} is not supported; {}", fields[known->first].path(), known->second.remedy);
  }
}

}  // namespace millrace
