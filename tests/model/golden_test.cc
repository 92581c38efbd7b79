// The model against what Moonshot's code computed.
#include <set>

#include "base/checksum.h"
#include "compute/reference.h"
#include "model/vision_tower.h"
#include "storage/reading/tower_files.h"
#include "support/files.h"
#include "support/loaded_model.h"

namespace millrace {
namespace {

constexpr double kTolerance = 1e-3;

std::vector<uint32_t> experts_of(const LayerReport& report) {
  std::vector<uint32_t> experts;
  for (const Route& route : report.routes) experts.push_back(route.expert);
  return experts;
}

// Every processor must give these very bytes. They change only if the arithmetic's definition does.
std::string digest_of(const Table& logits) {
  Floats all;
  for (const Floats& row : logits) append(all, row);
  return fmt::format("{:016x}", checksum_of(std::as_bytes(std::span(all))));
}

void expect_golden(const std::string& name, const BackendKind& kind, std::string_view digest) {
  LoadedModel model(golden_path(name), kind, 2);
  size_t layers = 0;
  const Table logits = model.logits_of(golden_integers(name, "ids"), [&](const LayerReport& report) {
    EXPECT_EQ(report.layer, layers++);
    const std::string prefix = fmt::format("layers.{}.", report.layer);
    SCOPED_TRACE(prefix);
    const Table run = golden_table(name, prefix + "run");
    EXPECT_TRUE(all_within(kTolerance, download_rows(model.backend(), report.running_sum.rows(0, run.size())), run));
    const bool is_dense = report.layer < model.config().dense_layers;
    EXPECT_EQ(experts_of(report), is_dense ? std::vector<uint32_t>() : golden_integers(name, prefix + "experts"));
  });
  EXPECT_EQ(layers, model.config().layers());
  EXPECT_TRUE(all_within(kTolerance, logits, golden_table(name, "logits")));
  EXPECT_EQ(digest_of(logits), digest);
}

using Golden = testing::TestWithParam<BackendKind>;
MILLRACE_TEST_ON_EVERY_BACKEND(Golden);

TEST_P(Golden, Tiny) { expect_golden("tiny", GetParam(), "66a18b9239da6378"); }
TEST_P(Golden, Odd) { expect_golden("odd", GetParam(), "0484d7d01f220ccc"); }
TEST_P(Golden, K31) { expect_golden("k3.1", GetParam(), "d3005f120a9cca83"); }

// What the tower makes of a golden picture's prepared pixels.
Table golden_picture_rows(const std::string& name, Backend& backend, size_t strip_patches) {
  TowerFiles files(golden_path("vision"));
  files.verify({});
  const TowerConfig& tower = files.config().tower;
  const SafetensorsFile expected(golden_path("vision.expected.safetensors"));
  const std::vector<size_t>& shape = expected.tensor(name + ".pixels").shape;
  const PatchGrid grid{shape[1] / tower.patch_pixels, shape[0] / tower.patch_pixels};
  const auto buffer = backend.allocate(grid.tokens() * tower.output_width * sizeof(float));
  const Rows rows = Rows::dense(buffer->address(), grid.tokens(), tower.output_width);
  run_tower(
      tower, backend,
      {grid, expected.read<uint8_t>(name + ".pixels"), std::bind_front(&TowerFiles::read, &files), {}, strip_patches},
      rows);
  return download_rows(backend, rows);
}

TEST_P(Golden, TowerInOneStripOrSeveral) {
  const std::unique_ptr<Backend> backend = GetParam().make(2, Cancellation::never());
  Table all;
  for (const std::string name : {"dot", "rgb", "grey", "wide", "progressive"}) {
    const Table rows = golden_picture_rows(name, *backend, TowerWork::kUsualStripPatches);
    EXPECT_TRUE(all_within(1e-4, rows, golden_table("vision", name + ".rows"))) << name;
    append(all, rows);
  }
  EXPECT_EQ(digest_of(all), "c9c2996e33d49969");
  EXPECT_TRUE(same_bits(golden_picture_rows("progressive", *backend, 28), slice(all, all.size() - 15, 15)));
}

INSTANTIATE_TEST_SUITE_P(Definition, Golden,
                         testing::Values(BackendKind{
                             "Reference", true, [](size_t, const Cancellation&) { return make_reference_backend(); }}),
                         testing::PrintToStringParamName());

// With the logits right, every needed expert was read; so this total leaves no room for a second read or a spare one.
TEST(Reads, APassReadsEachNeededExpertOnce) {
  for (const std::string name : {"tiny", "odd"}) {
    for (const size_t rows : {1, 3, 70}) {
      LoadedModel model(golden_path(name));
      const Tokens ids = golden_integers(name, "ids");
      Sequence first = model.new_sequence();
      Sequence second = model.new_sequence();
      size_t needed = 0;
      const std::vector<Table> logits =
          model.pass({{&first, std::span(ids).first(rows), rows}, {&second, std::span(ids).subspan(5, 2)}},
                     [&](const LayerReport& report) {
                       const std::vector<uint32_t> experts = experts_of(report);
                       needed += std::set(experts.begin(), experts.end()).size();
                     });
      EXPECT_TRUE(all_within(kTolerance, logits[0], slice(golden_table(name, "logits"), 0, rows)));
      EXPECT_EQ(model.expert_bytes_read(), needed * expert_layout(model.config().moe).size_bytes);
    }
  }
}

}  // namespace
}  // namespace millrace
