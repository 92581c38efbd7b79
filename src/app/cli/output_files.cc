#include "app/cli/output_files.h"

#include <unistd.h>

#include <algorithm>

#include "base/error.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/checkpoint/origin.h"
#include "storage/formats/manifest.h"
#include "storage/formats/pack_file.h"

namespace millrace {
namespace {

// Only the model's own files count, since earlier output may lie in the same folder.
bool is_model_file(std::string_view name) {
  return name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json") || name.ends_with("config.json") ||
         name == "tiktoken.model" || name == kManifestName || name == kChecksumTableName || name == kOriginName ||
         name.ends_with(".safetensors.download");
}

// Deltafin's folders and the drafters' all begin with k3-, and may be links to other drives.
bool is_in_model_subfolder(const std::filesystem::path& path, const std::filesystem::path& model_root) {
  std::error_code ignored;
  const std::string real_path = std::filesystem::canonical(path, ignored);
  const std::vector<std::string> names = list_folder(model_root);
  return std::any_of(names.begin(), names.end(), [&](const std::string& name) {
    const std::string folder = std::filesystem::weakly_canonical(model_root / name, ignored);
    return name.starts_with("k3-") && !folder.empty() && real_path.starts_with(folder + "/");
  });
}

}  // namespace

OutputFile::OutputFile(std::filesystem::path path) {
  std::error_code ignored;
  if (std::filesystem::is_regular_file(path, ignored) && ::access(path.c_str(), W_OK) == 0) {
    earlier_output_ = std::move(path);
  } else {
    const bool is_new = !std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
    file_ = File::create(path);
    if (is_new) created_.reset(new std::filesystem::path(std::move(path)));
  }
}

void OutputFile::Remover::operator()(std::filesystem::path* path) const {
  std::error_code ignored;
  if (!path->empty()) std::filesystem::remove(*path, ignored);
  delete path;
}

std::optional<File> OutputFile::open() && {
  if (created_) created_->clear();
  if (earlier_output_) return File::create(*earlier_output_);
  return std::move(file_);
}

OutputFiles::OutputFiles(const std::filesystem::path& model_root) : model_root_(model_root) {
  for (const std::string& name : list_folder(model_root)) {
    if (is_model_file(name)) protect(model_root / name, "the model's " + quote(name));
  }
  protect("/dev/stdin", "standard input");
}

void OutputFiles::protect(std::filesystem::path path, std::string role) {
  protected_.push_back({std::move(path), std::move(role)});
}

OutputFile OutputFiles::claim(std::string_view option, const std::optional<std::filesystem::path>& path) {
  if (!path) return {};
  std::error_code ignored;
  for (const Protected& other : protected_) {
    if (std::filesystem::is_regular_file(*path, ignored) && std::filesystem::equivalent(*path, other.path, ignored)) {
      fail("{} {} would overwrite {}; choose another file", option, quote_path(*path), other.role);
    }
  }
  if (std::filesystem::is_regular_file(*path, ignored) &&
      is_drive_folder(std::filesystem::canonical(*path, ignored).parent_path())) {
    fail("{} {} would overwrite a file of a placed drive; choose another file", option, quote_path(*path));
  }
  if (std::filesystem::canonical(*path, ignored).parent_path().filename() == kPackFolderName)
    fail("{} {} would overwrite a pack; choose another file", option, quote_path(*path));
  if (std::filesystem::is_regular_file(*path, ignored) && is_in_model_subfolder(*path, model_root_))
    fail("{} {} would overwrite the model's file; choose another one", option, quote_path(*path));
  protect(*path, fmt::format("the file of {}", option));
  return OutputFile(*path);
}

}  // namespace millrace
