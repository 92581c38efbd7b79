#include "engine/text/tokenizer.h"

#include <map>

#include "engine/text/pieces.h"
#include "engine/text/utf8.h"
#include "fixtures.h"

namespace millrace {
namespace {

std::string repeated(std::string_view text, size_t count) {
  std::string result;
  for (size_t done = 0; done < count; ++done) result += text;
  return result;
}

std::string fnv1a64(const std::vector<TokenId>& ids) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const TokenId id : ids) {
    for (int shift = 0; shift < 32; shift += 8) hash = (hash ^ (id >> shift & 0xff)) * 0x100000001b3;
  }
  return fmt::format("{:016x}", hash);
}

std::vector<size_t> chunk_bytes(const std::string& text) {
  std::vector<size_t> sizes;
  for (const std::string_view chunk : cut_into_chunks(text)) sizes.push_back(chunk.size());
  return sizes;
}

TEST(Utf8Stream, HoldsBackOnlyAnIncompleteCharacter) {
  Utf8Stream stream;
  EXPECT_EQ(stream.push("a\xf0\x9f"), "a");
  EXPECT_EQ(stream.push("\x98"), "");
  EXPECT_EQ(stream.push("\x80z\xe4"), "😀z");
  EXPECT_EQ(stream.finish(), "\ufffd");
  EXPECT_EQ(stream.finish(), "");
}

TEST(Utf8Stream, ReplacesEachMaximalInvalidSubsequenceWhereverTheBytesAreCut) {
  const std::map<std::string, size_t> replacements = {{"\x80", 1},         {"\xc0\xaf", 2},         {"\xe0\x9f\x80", 3},
                                                      {"\xed\xa0\x80", 3}, {"\xf4\x90\x80\x80", 4}, {"\xf0\x8f", 2},
                                                      {"\xf0\x9f\x98", 1}, {"\xe4\xb8\xe4", 2},     {"\xf5\x80", 2}};
  for (const auto& [invalid, count] : replacements) {
    const std::string bytes = "é" + invalid + "z";
    for (size_t cut = 0; cut <= bytes.size(); ++cut) {
      Utf8Stream stream;
      std::string text = stream.push(bytes.substr(0, cut));
      text += stream.push(bytes.substr(cut));
      EXPECT_EQ(text, "é" + repeated("\ufffd", count) + "z");
    }
  }
}

TEST(Characters, HaveTheClassSizesOfUnicode16) {
  const auto count = [](CharacterClasses mask, CharacterClasses wanted) {
    size_t total = 0;
    for (char32_t code = 0; code <= 0x10ffff; ++code) total += (classes_of(code) & mask) == wanted ? 1 : 0;
    return total;
  };
  EXPECT_EQ(count(kHan, kHan), 99'030);
  EXPECT_EQ(count(kSpace, kSpace), 25);
  EXPECT_EQ(count(kNumeric, kNumeric), 1911);
  EXPECT_EQ(count(kUpper | kLower, kUpper), 1858 + 31);
  EXPECT_EQ(count(kUpper | kLower, kLower), 2258);
  EXPECT_EQ(count(kSymbol | kSpace | kNumeric, 0), 1858 + 31 + 2258 + 404 + 136'477);
}

TEST(Pieces, MatchTheGoldens) {
  size_t checked = 0;
  for (const Json& golden : golden_cases("tokens.jsonl")) {
    if (golden["pieces"].is_null()) continue;
    std::vector<std::string_view> expected;
    for (const Json& piece : golden["pieces"].items) expected.emplace_back(piece.text);
    EXPECT_EQ(split_into_pieces(golden["text"].text), expected) << golden["name"].text;
    ++checked;
  }
  EXPECT_GT(checked, 100);
}

TEST(Chunks, AreCutInLongRunsAndAtSlices) {
  EXPECT_THAT(chunk_bytes(repeated("é", 25'000) + " "), ElementsAre(50'001));
  EXPECT_THAT(chunk_bytes("a " + repeated("é", 50'001)), ElementsAre(50'002, 50'000, 2));
  EXPECT_THAT(chunk_bytes(repeated(" \x1c", 12'501)), ElementsAre(25'000, 2));
  EXPECT_THAT(chunk_bytes(repeated("a ", 199'995) + repeated("b", 25'011)), ElementsAre(400'000, 25'000, 1));
}

TEST(ReleasedTokenizer, MatchesTheGoldens) {
  const Tokenizer* tokenizer = released_tokenizer();
  if (tokenizer == nullptr) GTEST_SKIP() << "needs MILLRACE_K3_FILES";
  EXPECT_EQ(tokenizer->vocab_size(), 163'840);
  const std::vector<Json> cases = golden_cases("tokens.jsonl");
  ASSERT_EQ(cases.size(), 150);
  for (const Json& golden : cases) {
    SCOPED_TRACE(golden["name"].text);
    std::string text = golden["text"].text;
    for (const Json& run : golden["repeat"].items) text += repeated(run.items[0].text, std::stoul(run.items[1].text));
    const std::vector<TokenId> ids = tokenizer->encode(text, is_true(golden["allow_special"]));
    if (golden["repeat"].is_null()) {
      EXPECT_EQ(ids, ids_in(golden["ids"]));
    } else {
      EXPECT_EQ(std::to_string(ids.size()), golden["n_ids"].text);
      EXPECT_EQ(fnv1a64(ids), golden["ids_fnv1a64"].text);
    }
    EXPECT_TRUE(tokenizer->decode(ids) == text);
  }
}

TEST(Tokenizer, DecodesWhatItEncodes) {
  Random random(1);
  for (const Tokenizer* tokenizer : available_tokenizers()) {
    for (int round = 0; round < 500; ++round) {
      std::string text = random_text(random, 30);
      const auto code = static_cast<char32_t>(random.below(0x110000 - 0x800));
      append_character(code < 0xd800 ? code : code + 0x800, text);
      text += random_text(random, 3);
      const std::vector<TokenId> plain = tokenizer->encode(text, false);
      ASSERT_EQ(tokenizer->decode(plain), text);
      ASSERT_EQ(tokenizer->decode(tokenizer->encode(text, true)), text);
      for (const TokenId id : plain) ASSERT_FALSE(tokenizer->is_special(id)) << text;
    }
  }
}

TEST(Tokenizer, PutsTheSpecialTokensAfterTheRanks) {
  const Tokenizer& tokenizer = byte_tokenizer();
  EXPECT_EQ(tokenizer.vocab_size(), 512);
  EXPECT_EQ(tokenizer.special_id("<|open|>"), 259);
  EXPECT_EQ(tokenizer.special_id("<|reserved_token_259|>"), std::nullopt);
  EXPECT_EQ(tokenizer.bytes_of(264), "<|reserved_token_264|>");
  EXPECT_THAT(tokenizer.encode("<<|open|>[BOS]a<|reserved_token_300|>[", true),
              ElementsAre('<', 259, 256, 'a', 300, '['));
  EXPECT_THAT(tokenizer.encode("[BOS]", false), ElementsAre('[', 'B', 'O', 'S', ']'));
}

TEST(Tokenizer, RefusesInvalidTextAndIds) {
  EXPECT_THAT(error_of([] { byte_tokenizer().encode("é!\xe4\xb8", false); }), HasSubstr("not valid UTF-8 at byte 3"));
  EXPECT_THAT(error_of([] { byte_tokenizer().bytes_of(512); }), HasSubstr("512 is out of range"));
  EXPECT_EQ(byte_tokenizer().decode(std::vector<TokenId>{0xe4, 256, 0xe4}), "\ufffd[BOS]\ufffd");
}

class TokenizerFiles : public ::testing::Test {
 protected:
  static constexpr const char* kNoNames = R"({"added_tokens_decoder": {}})";

  Tokenizer load(const std::string& ranks, const std::string& config = kNoNames) const {
    write_bytes(folder / "tiktoken.model", ranks);
    write_bytes(folder / "tokenizer_config.json", config);
    return Tokenizer::load(folder.path());
  }
  std::string ranks_error(const std::string& ranks) const {
    return error_of([&] { load(ranks); });
  }
  std::string names_error(const std::string& names) const {
    return error_of([&] { load(byte_ranks, R"({"added_tokens_decoder": )" + names + "}"); });
  }

  TemporaryFolder folder;
  std::string byte_ranks = read_bytes(golden_path("tiny/tiktoken.model"));
};

TEST_F(TokenizerFiles, MergeTheLowestRankFirstAndTheLeftmostOnATie) {
  // bc, ab, aa, bcd, aaaa
  const Tokenizer tokenizer = load(byte_ranks + "YmM= 256\nYWI= 257\nYWE= 258\nYmNk 259\nYWFhYQ== 260\n");
  EXPECT_THAT(tokenizer.encode("abc", false), ElementsAre('a', 256));
  EXPECT_THAT(tokenizer.encode("abcdab", false), ElementsAre('a', 259, 257));
  EXPECT_THAT(tokenizer.encode("aaaaaaa", false), ElementsAre(260, 258, 'a'));
  EXPECT_EQ(tokenizer.encode(repeated("a", 500'000), false), std::vector<TokenId>(125'000, 260));
}

TEST_F(TokenizerFiles, MayHaveAByteOrderMarkAndCrlf) {
  std::string ranks = "\xef\xbb\xbf";
  for (const char character : byte_ranks) ranks += character == '\n' ? "\r\n" : std::string(1, character);
  const Tokenizer tokenizer =
      load(ranks + "\r\nYWI= 256", "\xef\xbb\xbf{\r\n\"added_tokens_decoder\": {\"257\": {\"content\": \"[X]\"}}}\r\n");
  EXPECT_THAT(tokenizer.encode("ab[X]", true), ElementsAre(256, 257));
}

TEST_F(TokenizerFiles, NameTheLineOfAMalformedRank) {
  for (const char* line : {"YWI=", "YWI 256", "Y*I= 256", "==== 256", " 256"}) {
    EXPECT_THAT(ranks_error(byte_ranks + line),
                AllOf(HasSubstr("line 257 of"), HasSubstr("tiktoken.model"), HasSubstr("base64")));
  }
  EXPECT_THAT(ranks_error(byte_ranks + "YWI= 300"), HasSubstr("rank '300' where 256 is due"));
  EXPECT_THAT(ranks_error(byte_ranks + "YQ== 256"), HasSubstr("repeats the token of rank 97"));
  EXPECT_THAT(ranks_error("AA== 0\n"), HasSubstr("no token for the byte 0x01"));
  EXPECT_THAT(ranks_error(""), HasSubstr("no token for the byte 0x00"));
  EXPECT_THAT(ranks_error("version https://git-lfs.github.com/spec/v1\n"), HasSubstr("Git LFS pointer"));
}

TEST_F(TokenizerFiles, NameWhatIsWrongWithTheConfig) {
  EXPECT_THAT(error_of([&] { Tokenizer::load(folder.path()); }), HasSubstr("tiktoken.model"));
  EXPECT_THAT(names_error("\n\n{,}"), AllOf(HasSubstr("tokenizer_config.json"), HasSubstr("line 3")));
  EXPECT_THAT(names_error("[]"), HasSubstr("no added_tokens_decoder"));
  for (const std::string id : {"255", "512", "256x", "-1"}) {
    EXPECT_THAT(names_error("{\"" + id + R"(": {"content": "x"}})"), HasSubstr("are 256 to 511"));
  }
  EXPECT_THAT(names_error(R"({"256": {"content": ""}})"), HasSubstr("no content for the token 256"));
  EXPECT_THAT(names_error(R"({"256": {"content": "<|res"}})"), HasSubstr("cannot be told from another"));
  EXPECT_THAT(names_error(R"({"511": {"content": "<|res"}})"), HasSubstr("cannot be told from another"));
}

}  // namespace
}  // namespace millrace
