#include "storage/reading/pack_search.h"

#include <algorithm>

#include "base/error.h"
#include "storage/checkpoint/model_folder.h"

namespace millrace {
namespace {

bool fits(const PackIndex& index, const PackSlot& slot) {
  const auto is_same = [](const PackIndex::Entry& entry, const TensorSpec& matrix) {
    return entry.name == matrix.name && entry.rows == matrix.shape[0] && entry.columns == matrix.shape[1];
  };
  return index.form == slot.form &&
         std::equal(index.entries.begin(), index.entries.end(), slot.matrices.begin(), slot.matrices.end(), is_same);
}

std::string stale_fault(const std::filesystem::path& path, const std::string& name) {
  return fmt::format("{} is stale: tensor {} has changed", quote_path(path), quote(name));
}

// A drive that was away can bring back a part of an older pack, so there may be several.
std::vector<Pack> gather_parts(const PackSlot& slot, std::span<const PackFolder> folders, std::string& fault) {
  std::vector<Pack> packs;
  for (size_t folder = 0; folder < folders.size(); ++folder) {
    const std::filesystem::path path = folders[folder].path / slot.file_name;
    try {
      if (is_absent(path)) continue;
      PackPart part = read_pack_part(path);
      const auto file = std::make_shared<File>(File::open_uncached(path));
      auto pack = std::find_if(packs.begin(), packs.end(), [&](const Pack& each) { return each.index == part.index; });
      if (pack == packs.end()) pack = packs.insert(pack, {std::move(part.index)});
      pack->parts.resize(pack->index.parts);
      pack->parts[part.number].push_back({folder, file});
    } catch (const Error& error) {
      if (fault.empty()) fault = cause_of(error.what());
    }
  }
  return packs;
}

std::string fault_of(Pack& pack, const PackSlot& slot, const Originals& originals) {
  const auto is_missing = [](const auto& copies) { return copies.empty(); };
  const std::filesystem::path& path =
      std::find_if_not(pack.parts.begin(), pack.parts.end(), is_missing)->front().file->path();
  if (!fits(pack.index, slot)) return fmt::format("{} is stale: it holds other matrices", quote_path(path));
  if (const auto missing = std::count_if(pack.parts.begin(), pack.parts.end(), is_missing); missing > 0)
    return fmt::format("{} lacks {} of its {} parts", quote_path(path), missing, pack.parts.size());
  for (const PackIndex::Entry& entry : pack.index.entries) {
    const Originals::Likeness likeness = originals.compare(entry);
    if (likeness == Originals::Likeness::kOther) return stale_fault(path, entry.name);
    pack.must_be_compared |= likeness == Originals::Likeness::kMustBeRead;
  }
  return {};
}

}  // namespace

PackFinding find_pack(const PackSlot& slot, std::span<const PackFolder> folders, const Originals& originals) {
  PackFinding finding;
  for (Pack& pack : gather_parts(slot, folders, finding.fault)) {
    std::string fault = fault_of(pack, slot, originals);
    if (fault.empty()) return {std::move(pack)};
    if (finding.fault.empty()) finding.fault = std::move(fault);
  }
  return finding;
}

std::string compare_with_originals(const Pack& pack, Originals& originals,
                                   const std::function<void(uint64_t)>& on_bytes) {
  for (const PackIndex::Entry& entry : pack.index.entries) {
    const uint64_t digest = originals.read(entry.name, [&](auto bytes) { on_bytes(bytes.size()); });
    if (digest != entry.original_digest) return stale_fault(pack.path(), entry.name);
  }
  return {};
}

std::string summarize_faults(std::span<const std::string> faults) {
  return faults.front() + (faults.size() > 1 ? fmt::format(" (and {} more packs have faults)", faults.size() - 1) : "");
}

}  // namespace millrace
