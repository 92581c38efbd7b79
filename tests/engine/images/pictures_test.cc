// From files to pixels, against Moonshot's processor.
#include "../text/fixtures.h"
#include "engine/images/image_reader.h"
#include "engine/images/prepare.h"

namespace millrace {
namespace {

TEST(Pictures, BecomeTheReferencesBytes) {
  const VisionConfig config = read_vision_config(golden_path("vision"));
  const SafetensorsFile expected(golden_path("vision.expected.safetensors"));
  const std::vector<Json> cases = golden_cases("vision.images.jsonl");
  ASSERT_EQ(cases.size(), 14);
  for (const Json& golden : cases) {
    SCOPED_TRACE(golden["name"].text);
    Bitmap bitmap = decode_picture(read_bytes(golden_path("pictures") / golden["file"].text));
    if (is_true(golden["as_stored"])) bitmap.orientation = 1;
    const Image image = describe_image(config, bitmap, 0);
    EXPECT_THAT(ids_in(golden["size"]), ElementsAre(image.width, image.height));
    EXPECT_EQ(image.positions, std::stoul(golden["tokens"].text));
    EXPECT_TRUE(prepare_pixels(config, std::move(bitmap)) == expected.read<uint8_t>(golden["name"].text + ".pixels"));
  }
}

TEST(Pictures, GetTheReferencesSizesUnderTheReleasedLimits) {
  const VisionConfig config = released_vision_config(released_config());
  std::istringstream lines(read_bytes(golden_path("vision.sizes.csv")));
  std::string line;
  std::getline(lines, line);
  size_t count = 0;
  for (; lines >> line; ++count) {
    const size_t width = std::stoul(line);
    const size_t height = std::stoul(line.substr(line.find(',') + 1));
    const PreparedSize size = prepared_size(config, width, height);
    EXPECT_EQ(fmt::format("{},{},{},{},{},{},{},{},{}", width, height, size.width, size.height,
                          size.grid.columns * 14 - size.width, size.grid.rows * 14 - size.height, size.grid.columns,
                          size.grid.rows, size.grid.tokens()),
              line);
  }
  EXPECT_EQ(count, 39);
}

TEST(Pictures, ThatAreCutShortAreRefused) {
  for (const char* name : {"rgb.png", "key.png", "photo.jpg", "progressive.jpg"}) {
    const std::string file = read_bytes(golden_path("pictures") / name);
    for (const size_t length : {size_t{20}, file.size() / 2, file.size() - 40})
      EXPECT_THAT(error_of([&] { decode_picture(file.substr(0, length)); }), HasSubstr("damaged")) << name << length;
  }
}

TEST(Pictures, TakeMemoryThatGrowsLinearlyWithThePatches) {
  const TowerConfig tower = released_vision_config(released_config()).tower;
  const auto bytes_for = [&](size_t rows) { return tower_backend_bytes(tower, {256, rows}); };
  EXPECT_EQ(bytes_for(256) - bytes_for(128), 2 * (bytes_for(128) - bytes_for(64)));
  EXPECT_LT(bytes_for(256), 1400 * kMiB);
}

}  // namespace
}  // namespace millrace
