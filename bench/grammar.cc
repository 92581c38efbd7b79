// What enforcing a format costs at a tokenizer's vocabulary, and the passes that it saves on the demo's tool calls.
#include <algorithm>
#include <sstream>

#include "base/error.h"
#include "benchmarks.h"
#include "engine/grammar/reply_guide.h"
#include "engine/scheduler.h"
#include "engine/text/chat_request.h"

namespace millrace {
namespace {

struct MaskCase {
  const char* name;
  std::string schema;
  std::string answer;
};

// As many subschemas as the limit allows, no two alike.
MaskCase largest_case() {
  std::string properties;
  for (size_t index = 1; index < kMaxSubschemas; ++index)
    properties += fmt::format(R"(, "key_{}": {{"type": "string", "maxLength": {}}})", index, index + 10);
  return {"999 optional strings", fmt::format(R"({{"properties": {{{}}}}})", properties.substr(2)),
          R"({"key_1": "flour", "key_500": "The wheel turns."})"};
}

std::vector<MaskCase> mask_cases() {
  const std::string order =
      R"({"customer": "Zoë of the upper mill", "day": "2026-01-31", "note": "Leave them by the \"old\" wheel.\n", )"
      R"("sacks": [{"grain": "rye", "kilograms": 25}, {"grain": "wheat", "kilograms": 12.5}], "paid": false})";
  return {
      {"any object", R"({"type": "object"})", order},
      {"a nested record",
       R"({"properties": {"customer": {"type": "string", "maxLength": 80}, "day": {"format": "date"},
               "note": {"type": "string"}, "sacks": {"items": {"properties": {"grain": {"enum": ["rye", "wheat"]},
               "kilograms": {"type": "number", "minimum": 0}}, "required": ["grain", "kilograms"]}},
               "paid": {"type": "boolean"}}, "required": ["customer", "day", "note", "sacks", "paid"]})",
       order},
      {"a pattern", R"({"pattern": "^[A-Z][a-z]+( [a-z]+)*\\.$"})", R"("The water drives the wheel all day.")"},
      {"a pattern of 1,000 characters", R"({"pattern": "^.{1,1000}$"})", R"("The water drives the wheel all day.")"},
      largest_case()};
}

void report_masks(const MaskCase& each, GrammarLibrary& library) {
  const Json schema = parse_json(each.schema, each.name);
  const Stopwatch compiling;
  const ReplyFormat format{.answer = answer_grammar(Field(schema, each.name), Strictness::kStrict)};
  ReplyCursor cursor(format, library);
  const double compile_seconds = compiling.seconds();
  std::vector<double> mask_seconds;
  for (const TokenId token : library.tokenizer().encode(each.answer, false)) {
    std::vector<float> logits(library.tokenizer().vocab_size());
    const Stopwatch masking;
    cursor.restrict(logits);
    if (logits[token] != 0 || !cursor.accept(token)) fail("{} refuses its own answer; report this", each.name);
    mask_seconds.push_back(masking.seconds());
  }
  fmt::print("  {}: {:.2f} ms a mask, and {:.2f} at most; {:.2f} s to compile\n", each.name, 1e3 * median(mask_seconds),
             1e3 * std::ranges::max(mask_seconds), compile_seconds);
}

PhaseStats decode_calls(const std::filesystem::path& demo, const std::filesystem::path& prompts) {
  const Tokenizer tokenizer = Tokenizer::load(demo);
  const auto library = std::make_shared<GrammarLibrary>(tokenizer);
  const StoredModel model = open_stored_model(demo);
  PhaseStats total;
  std::istringstream lines(read_text_file(prompts, kMiB));
  for (std::string line; std::getline(lines, line);) {
    const Json entry = parse_json(line, quote_path(prompts));
    if (entry["kind"].text != "tool") continue;
    const ChatRequest chat = chat_request_from(entry["request"]);
    const auto format = std::make_shared<ReplyFormat>(ReplyFormat{.begins_thinking = chat.thinking});
    for (const Json& tool : entry["request"]["tools"].items) {
      const Json& function = tool["function"];
      format->calls.push_back(
          call_format(function["name"].text, Field(function["parameters"], ""), Strictness::kLenient));
    }
    Engine engine({.model_root = demo, .device = "cpu", .drafts = {DraftMode::kGrammar}}, model,
                  make_drives(*model.map), Cancellation::never(), {});
    GenerationObserver nobody;
    const GenerationRequest request{.prompt = encode_chat(tokenizer, chat),
                                    .max_new_tokens = 400,
                                    .guide = std::make_shared<ReplyGuide>(format, library)};
    total = total + Generator(engine).generate(request, nobody).stats.decode;
  }
  return total;
}

}  // namespace

void report_grammar(const std::filesystem::path& tokenizer_folder, const std::filesystem::path& demo,
                    const std::filesystem::path& prompts) {
  const Tokenizer tokenizer = Tokenizer::load(tokenizer_folder);
  GrammarLibrary library(tokenizer);
  const Stopwatch reading;
  library.start(ValueGrammar::json(R"({"type": "null"})"));
  fmt::print("A vocabulary of {} tokens, read once in {:.2f} s\n", tokenizer.vocab_size(), reading.seconds());
  for (const MaskCase& each : mask_cases()) report_masks(each, library);
  const PhaseStats calls = decode_calls(demo, prompts);
  fmt::print("The demo's tool calls with --draft grammar: {:.2f} passes a token ({} tokens, with the reasoning)\n",
             ratio(calls.passes, calls.tokens()), calls.tokens());
}

}  // namespace millrace
