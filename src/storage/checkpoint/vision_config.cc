#include "storage/checkpoint/vision_config.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "storage/checkpoint/model_folder.h"

namespace millrace {
namespace {

constexpr size_t kMaxPatchPixels = 64;
constexpr size_t kMaxImagePatches = size_t{1} << 20;
constexpr size_t kMaxSidePatches = 4096;

nlohmann::json read_config_object(const std::filesystem::path& path) {
  return parse_config_object(read_text_file(open_model_file(path).path(), kMaxModelConfigBytes), quote_path(path));
}

TowerConfig read_tower(ConfigSection vision, size_t hidden_width) {
  vision.expect("norm_type", "rmsnorm");
  vision.expect("merge_type", "sd2_tpool");
  vision.expect("mm_projector_type", "patchmergerv2");
  vision.expect("pos_emb_interpolation_mode", "bilinear");
  vision.expect_if_present("pos_emb_type", "divided_fixed");
  vision.expect_if_present("mlp_type", "mlp2");
  for (const char* key : {"attn_bias", "linear_bias", "patch_embed_proj_bias"}) vision.expect(key, false);
  if (vision.whole_numbers("merge_kernel_size", 1, kMaxWidth) != std::vector{kMergedSide, kMergedSide})
    vision.refuse("merge_kernel_size", "Millrace supports only [2, 2]");
  vision.expect("text_hidden_size", hidden_width);
  const TowerConfig tower{vision.whole_number("patch_size", 1, kMaxPatchPixels),
                          vision.whole_number("vt_hidden_size", 1, kMaxWidth / kPatchesPerToken),
                          vision.whole_number("vt_intermediate_size", 1, kMaxWidth),
                          vision.whole_number("vt_num_hidden_layers", 1, kMaxLayers),
                          vision.whole_number("vt_num_attention_heads", 1, kMaxHeads),
                          vision.whole_number("qkv_hidden_size", 1, kMaxWidth),
                          vision.whole_number("init_pos_emb_height", 1, kMaxSidePatches),
                          vision.whole_number("init_pos_emb_width", 1, kMaxSidePatches),
                          hidden_width,
                          vision.real_number("projector_ln_eps", 1e-30, 1)};
  vision.expect_if_present("mm_hidden_size", tower.width);
  if (tower.attention_width % (4 * tower.heads) != 0)
    vision.reject("qkv_hidden_size", "rotation needs a multiple of 4 for each of vt_num_attention_heads");
  // Moonshot's code ignores these.
  vision.ignore({"activation_func", "projector_hidden_act"});
  vision.refuse_unknown_features();
  return tower;
}

Chessboard read_chessboard(ConfigSection background) {
  background.expect("pattern", "chessboard");
  Chessboard board{background.whole_number("chessboard_square_size", 1, kMaxWidth),
                   {static_cast<uint8_t>(background.whole_number("chessboard_white_value", 0, 255)),
                    static_cast<uint8_t>(background.whole_number("chessboard_gray_value", 0, 255))}};
  background.expect("chessboard_square_on_top_left", true);
  return board;
}

}  // namespace

bool has_vision_config(const std::filesystem::path& model_root) {
  const nlohmann::json config = read_config_object(metadata_folder(model_root) / "config.json");
  return ConfigSection(config, "").has("vision_config");
}

VisionConfig read_vision_config(const std::filesystem::path& model_root) {
  const ModelConfig language_model = read_config(model_root);
  const std::filesystem::path folder = metadata_folder(model_root);
  const nlohmann::json config = read_config_object(folder / "config.json");
  ConfigSection top(config, quote_path(folder / "config.json"));
  TowerConfig tower = read_tower(top.section("vision_config"), language_model.hidden_width);

  const nlohmann::json preprocessor = read_config_object(folder / kPreprocessorConfigName);
  ConfigSection media =
      ConfigSection(preprocessor, quote_path(folder / kPreprocessorConfigName)).section("media_proc_cfg");
  media.expect("patch_size", tower.patch_pixels);
  media.expect("merge_kernel_size", kMergedSide);
  media.expect("fixed_output_tokens", nullptr);
  media.expect("transparent_bg_fill_stage", "after_resize");
  std::ranges::copy(media.real_numbers("image_mean", kColours, 0, 1), tower.means.begin());
  std::ranges::copy(media.real_numbers("image_std", kColours, 1e-3, 1e3), tower.deviations.begin());
  return {tower, media.whole_number("in_patch_limit", 1, kMaxImagePatches),
          media.whole_number("patch_limit_on_one_side", 1, kMaxSidePatches),
          read_chessboard(media.section("transparent_bg_config")),
          static_cast<TokenId>(top.whole_number("media_placeholder_token_id", 0, language_model.vocab_size - 1))};
}

VisionConfig released_vision_config(const ModelConfig& language_model) {
  constexpr size_t kTokensFromPadOn = 235;
  return {.tower = {.patch_pixels = 14,
                    .width = 1024,
                    .inner_width = 4096,
                    .blocks = 27,
                    .heads = 12,
                    .attention_width = 1536,
                    .table_rows = 64,
                    .table_columns = 64,
                    .output_width = language_model.hidden_width,
                    .projector_epsilon = 1e-5F,
                    .means = {0.5, 0.5, 0.5},
                    .deviations = {0.5, 0.5, 0.5}},
          .most_patches = 65536,
          .most_side_patches = 512,
          .chessboard = {8, {255, 180}},
          .pad_token = static_cast<TokenId>(language_model.vocab_size - kTokensFromPadOn)};
}

}  // namespace millrace
