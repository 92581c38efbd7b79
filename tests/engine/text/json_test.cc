#include "engine/text/json.h"

#include <map>

#include "support/files.h"

namespace millrace {
namespace {

std::string respelled(std::string_view text) { return spaced_json(parse_json(text, "the text")); }

std::string error_in(std::string_view text) {
  return error_of([&] { parse_json(text, "the text"); });
}

Json parse_in_parts(std::string_view text, size_t part_bytes,
                    const std::function<void(const JsonGrowth&)>& on_growth = {}) {
  const auto next_part = [&] {
    std::string part(text.substr(0, part_bytes));
    text.remove_prefix(part.size());
    return part;
  };
  return parse_json_parts(next_part, on_growth, "the text");
}

TEST(Json, ReadsTheSameWhereverItsPartsEnd) {
  const std::string valid =
      "{\"a\" :\n [true, false,null, -12.5e+10, 1234567890123, -Infinity, NaN], \"é世😀\": "
      "\"\\ud83d\\ude00\\ud83d\\u0041\\n\"} ";
  for (size_t part_bytes = 1; part_bytes < 14; ++part_bytes) {
    EXPECT_EQ(spaced_json(parse_in_parts("\xef\xbb\xbf" + valid, part_bytes)), respelled(valid));
    for (const std::string& invalid :
         {valid + "\n1", valid.substr(0, 30), std::string("[\"abc\xe4\xb8\"]"), std::string("\xff\xfe[ 1]")}) {
      EXPECT_EQ(error_of([&] { parse_in_parts(invalid, part_bytes); }), error_in(invalid));
    }
  }
}

TEST(Json, ReportsEachMembersGrowthBeforeItEnds) {
  const std::string text =
      "{\"long\": \"" + std::string(1000, 'x') + "\"," + std::string(500, ' ') + "\"list\": [1,2,3]}";
  std::map<std::string, JsonGrowth> totals;
  size_t reports_within_string = 0;
  parse_in_parts(text, 100, [&](const JsonGrowth& growth) {
    totals[std::string(growth.member)].items += growth.items;
    totals[std::string(growth.member)].bytes += growth.bytes;
    reports_within_string += growth.last_item_bytes > 100 && growth.last_item_bytes < 1000 ? 1 : 0;
  });
  EXPECT_EQ(totals["long"].bytes, 1003U);
  EXPECT_EQ(totals["list"].items, 4U);
  EXPECT_EQ(totals["list"].bytes, 8U);
  EXPECT_EQ(reports_within_string, 9U);
}

TEST(Json, SpellsNumbersAsPythonDoes) {
  EXPECT_EQ(respelled("[2,2.0,1e2,1.50,-0,-0.0,-123456789012345678901234567890]"),
            "[2, 2.0, 100.0, 1.5, 0, -0.0, -123456789012345678901234567890]");
  EXPECT_EQ(respelled("[0.0001,0.00001,1E15,1e+16,15e299,5e-324,0.30000000000000004]"),
            "[0.0001, 1e-05, 1000000000000000.0, 1e+16, 1.5e+300, 5e-324, 0.30000000000000004]");
  EXPECT_EQ(respelled("[NaN,Infinity,-Infinity,1e999,-1e999,1e-999]"),
            "[NaN, Infinity, -Infinity, Infinity, -Infinity, 0.0]");
}

TEST(Json, SpellsStringsAsPythonDoes) {
  EXPECT_EQ(respelled(R"("\"\\\/\n\r\t\b\f\u0000\u001F\u007f\u00E9\ud83d\ude00")"), R"("\"\\/\n\r\t\b\f\u0000\u001f)"
                                                                                    "\x7fé😀\"");
  EXPECT_EQ(respelled(R"("\ud83d-\ude00\ud83d\u0041")"), "\"\ufffd-\ufffd\ufffdA\"");
}

TEST(Json, KeepsOrSortsKeys) {
  const Json value = parse_json(R"( {"é": 1, "b": {"z": [], "a": {}}, "é": null, "B": [true, false]} )", "the text");
  EXPECT_EQ(spaced_json(value), R"({"é": null, "b": {"z": [], "a": {}}, "B": [true, false]})");
  EXPECT_EQ(sorted_compact_json(value), R"({"B":[true,false],"b":{"a":{},"z":[]},"é":null})");
}

TEST(Json, RefusesMalformedText) {
  for (const char* text :
       {"",   "[1,]", "[1 2]", "{\"a\" 1}", "{\"a\":1,}", "{a:1}",     "01",          "1.",   ".5",   "1e", "-",
        "+1", "nul",  "\"a",   "\"\n\"",    "\"\\x\"",    "\"\\u12\"", "\"\\u-123\"", "\"\\", "{} x", "[}"}) {
    EXPECT_THAT(error_in(text), HasSubstr("the text is not valid JSON")) << text;
  }
  EXPECT_THAT(error_in("[1,\n ?]"), HasSubstr("expected a value on line 2, at byte 5"));
  EXPECT_THAT(error_in("\"\xff\""), HasSubstr("not valid UTF-8 at byte 1"));
}

TEST(Json, HasLimits) {
  const std::string deepest = std::string(kMaxJsonDepth, '[') + std::string(kMaxJsonDepth, ']');
  EXPECT_EQ(respelled(deepest), deepest);
  EXPECT_THAT(error_in("{\"a\":" + deepest + "}"), HasSubstr("more than 128 levels"));
  EXPECT_THAT(error_in(std::string(1'000'000, '[')), HasSubstr("more than 128 levels"));

  std::string values = "[";
  for (size_t count = 0; count < kMaxJsonValues; ++count) values += "0,";
  EXPECT_THAT(error_in(values + "0]"), HasSubstr("more than 2000000 JSON values"));
}

TEST(Json, TakesObjectsWithManyKeys) {
  std::string text = "{";
  for (int key = 0; key < 200'000; ++key) text += fmt::format("\"{:06}\":0,", key);
  text.back() = '}';
  EXPECT_TRUE(sorted_compact_json(parse_json(text, "the text")) == text);
}

}  // namespace
}  // namespace millrace
