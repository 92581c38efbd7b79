#include <gmock/gmock.h>

#include "engine/grammar/pattern.h"
#include "engine/grammar/reply_guide.h"
#include "support/files.h"

namespace millrace {
namespace {

std::string text_of(std::string_view pattern) { return whole_pattern(pattern).value_or(WholePattern()).text; }

TEST(Pattern, AnEndWithoutAnAnchorTakesAnyText) {
  EXPECT_EQ(text_of("^a$"), "^(?:a)$");
  EXPECT_EQ(text_of("^a|[|$](b|c)$"), R"(^(?:a[^\n\r]*|[^\n\r]*[\$\|](b|c))$)");
  EXPECT_EQ(text_of("^é😀$"), R"(^(?:\u00e9\u{1f600})$)");
  for (const char* pattern : {"a(?!b)", R"((a)\1)", R"(\p{L})", "(^a)", "a$b", "\"", R"(a\n)", "a\\"})
    EXPECT_EQ(text_of(pattern), "") << pattern;
}

TEST(ValueGrammar, PassesOnWhyTheLibraryRefuses) {
  EXPECT_THAT(error_of([] { ValueGrammar::json(R"({"type": "colour"})"); }),
              testing::AllOf(testing::HasSubstr("colour"), testing::HasSubstr("; simplify the schema")));
}

class Guiding : public testing::Test {
 protected:
  // Whether the text can be the whole value of a strict tool's one argument.
  bool takes(std::string_view property, std::string_view type, std::string_view text) {
    const Json schema = parse_json(fmt::format(R"({{"properties": {{"a": {}}}}})", property), "");
    const ReplyFormat format{.calls = {call_format("f", Field(schema, ""), strictness_)}, .must_call = true};
    std::vector<TokenId> ids = TagEncoder(tokenizer_)
                                   .close("response")
                                   .open("tools")
                                   .open("call", {{"tool", "f"}, {"index", "1"}})
                                   .open("argument", {{"key", "a"}, {"type", type}})
                                   .ids();
    tokenizer_.append_ids(text, false, kAnyContext, ids);
    for (const TokenId id : TagEncoder(tokenizer_).close("argument").close("call").close("tools").end_message().ids())
      ids.push_back(id);
    ReplyCursor cursor(format, library_);
    for (const TokenId id : ids) {
      std::vector<float> logits(tokenizer_.vocab_size());
      cursor.restrict(logits);
      const bool is_accepted = cursor.accept(id);
      EXPECT_EQ(is_accepted, logits[id] == 0);
      if (!is_accepted) return false;
    }
    return cursor.has_ended();
  }

  Tokenizer tokenizer_ = Tokenizer::load(golden_path("tiny"));
  GrammarLibrary library_{tokenizer_};
  Strictness strictness_ = Strictness::kStrict;
};

TEST_F(Guiding, AStringArgumentIsRawText) {
  EXPECT_TRUE(takes(R"({"type": "string"})", "string", "\"a\"\n<|close|>argument<|sep|>"));
  EXPECT_TRUE(takes(R"({"maxLength": 4})", "string", "\"\\\né"));
  EXPECT_FALSE(takes(R"({"maxLength": 4})", "string", "abcde"));
  EXPECT_TRUE(takes(R"({"pattern": "b"})", "string", "abc"));
  EXPECT_FALSE(takes(R"({"pattern": "b"})", "string", "ac"));
  EXPECT_TRUE(takes(R"({"enum": ["a", "ab"]})", "string", "a"));
  EXPECT_FALSE(takes(R"({"enum": ["a", "ab"]})", "string", " a"));
  EXPECT_FALSE(takes(R"({"enum": ["1"]})", "number", "1"));
  EXPECT_TRUE(takes(R"({"format": "date"})", "string", "2026-01-31"));
  EXPECT_FALSE(takes(R"({"format": "date"})", "string", "2026-01"));
}

TEST_F(Guiding, AClassHasItsOwnCharacters) {
  for (const auto& [pattern, good, bad] : std::vector<std::array<const char*, 3>>{{R"([\\w-\\.])", "-", ","},
                                                                                  {"[éa]", "a", "b"},
                                                                                  {R"(\\x41B)", "AB", "A"},
                                                                                  {"[a^]", "^", "b"},
                                                                                  {R"([^\\S\\n])", " ", "\n"},
                                                                                  {R"([\\s\\S])", "\n", ""},
                                                                                  {R"([\\]-a\"])", "_", "b"}}) {
    const std::string schema = fmt::format(R"({{"pattern": "^{}$"}})", pattern);
    EXPECT_TRUE(takes(schema, "string", good)) << pattern;
    EXPECT_FALSE(takes(schema, "string", bad)) << pattern;
  }
}

TEST_F(Guiding, DatesAndAddressesAreRealOnes) {
  for (const char* day : {"2024-02-29", "2000-02-29", "2026-12-31", "2026-04-30", "0001-02-28"})
    EXPECT_TRUE(takes(R"({"format": "date"})", "string", day)) << day;
  for (const char* day : {"2026-02-29", "1900-02-29", "2026-11-31", "2026-02-30", "0000-01-01"})
    EXPECT_FALSE(takes(R"({"format": "date"})", "string", day)) << day;
  EXPECT_TRUE(takes(R"({"format": "date-time"})", "string", "2026-01-31T23:59:59.5+01:00"));
  EXPECT_FALSE(takes(R"({"format": "time"})", "string", "12:00:60Z"));
  EXPECT_TRUE(takes(R"({"format": "ipv4"})", "string", "0.10.199.255"));
  EXPECT_FALSE(takes(R"({"format": "ipv4"})", "string", "005.69.98.32"));
  EXPECT_TRUE(takes(R"({"format": "hostname"})", "string", "a.b"));
}

TEST_F(Guiding, AToolThatIsNotStrictMayMakeEveryValidCall) {
  constexpr std::string_view kPair = R"({"properties": {"x": {"type": "null"}, "y": {"maxLength": 2}}})";
  EXPECT_FALSE(takes(kPair, "object", R"({"y": "\n", "x": null})"));
  strictness_ = Strictness::kLenient;
  EXPECT_TRUE(takes(kPair, "object", R"({"y": "\n", "x": null})"));
  EXPECT_FALSE(takes(kPair, "object", "{"));
  EXPECT_FALSE(takes(R"({"type": "integer", "not": {"const": 1}})", "number", "1.5"));
  EXPECT_TRUE(takes(R"({"type": "number", "minimum": 0})", "number", "1e-7"));
  EXPECT_TRUE(takes(R"({"type": "boolean", "nullable": true})", "null", "null"));
}

}  // namespace
}  // namespace millrace
