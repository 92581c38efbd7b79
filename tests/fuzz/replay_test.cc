// Keeps the fuzzer's targets in working order, and what it has found mended.
#include <map>

#include "base/random.h"
#include "engine/prefixes/blob_store.h"
#include "support/files.h"
#include "targets.h"

namespace millrace {
namespace {

TEST(Parsers, TakeTheirSamplesAndRefuseDamageWithAnError) {
  Random random(1);
  for (const FuzzTarget& target : fuzz_targets()) {
    for (const std::string& sample : target.samples) {
      EXPECT_EQ(error_of([&] { target.parse(sample); }), "no error") << target.name;
      for (size_t trial = 0; trial < 40; ++trial) {
        std::string damaged = trial % 4 == 0 ? sample.substr(0, random.below(sample.size()) + 1) : sample;
        damaged[random.below(damaged.size())] = static_cast<char>(random.next());
        EXPECT_NO_THROW(error_of([&] { target.parse(damaged); })) << target.name;
      }
    }
  }
}

TEST(Parsers, RefuseAnyOtherNumberWhereAWholeOneBelongs) {
  const std::multimap<std::string, std::string> keys = {{"qwen_tokenizer", R"("b":)"},
                                                        {"qwen_tokenizer", R"("id":)"},
                                                        {"origin", R"(_version": )"},
                                                        {"origin", R"(_bytes": )"},
                                                        {"origin", R"("size": )"}};
  size_t tried = 0;
  for (const FuzzTarget& target : file_targets()) {
    for (auto [key, end] = keys.equal_range(target.name); key != end; ++key, ++tried) {
      for (const char* number : {"4e52", "1.5", "-1", "true"}) {
        std::string text = target.samples.front();
        const size_t start = text.find(key->second) + key->second.size();
        text.replace(start, text.find(',', start) - start, number);
        EXPECT_THAT(error_of([&] { target.parse(text); }), HasSubstr("run millrace setup")) << key->second << number;
      }
    }
  }
  EXPECT_EQ(tried, keys.size());
}

TEST(SavedPrefixes, AFileOfVersionOneOpens) {
  BlobKey key{};
  key.fill(7);
  const Blob blob = read_blob_file(golden_path("../formats/prefixes-1/sample.state"), key, 12);
  EXPECT_EQ(std::string_view(reinterpret_cast<const char*>(blob.data()), blob.size()), "three floats");
}

}  // namespace
}  // namespace millrace
