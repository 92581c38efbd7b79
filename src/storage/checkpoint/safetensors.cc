#include "storage/checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <tuple>
#include <unordered_set>
#include <utility>

#include "base/units.h"
#include "storage/checkpoint/model_folder.h"

namespace millrace {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are used as they are stored");

// Keeps sums of offsets from wrapping.
constexpr uint64_t kMaxOffset = uint64_t{1} << 62;

[[noreturn]] void fail_malformed(const File& file, std::string_view cause) {
  fail("{} is malformed: {}; download or copy it again", quote_path(file.path()), cause);
}

// 0 for a dtype that the format does not have.
uint64_t element_bits(std::string_view dtype) {
  if (dtype == "U8" || dtype == "I8" || dtype == "BOOL" || dtype.starts_with("F8_")) return 8;
  if (dtype == "BF16" || dtype == "F16" || dtype == "I16" || dtype == "U16") return 16;
  if (dtype == "F32" || dtype == "I32" || dtype == "U32") return 32;
  if (dtype == "F64" || dtype == "I64" || dtype == "U64" || dtype == "C64") return 64;
  return dtype == "F4" ? 4 : dtype.starts_with("F6_") ? 6 : 0;
}

bool size_fits_shape(const StoredTensor& tensor) {
  uint64_t bits = element_bits(tensor.dtype);
  for (const size_t length : tensor.shape) {
    if (__builtin_mul_overflow(bits, length, &bits)) return false;
  }
  return bits % 8 == 0 && bits / 8 == tensor.size_bytes;
}

// Receives nlohmann's SAX events. A tree of the release's headers would take several times as long to build.
class HeaderReader {
 public:
  HeaderReader(const File& file, uint64_t data_offset, std::vector<StoredTensor>& tensors)
      : file_(file), data_offset_(data_offset), tensors_(tensors) {}

  bool key(std::string& text) {
    if (depth_ == kInHeader) {
      tensor_ = {.name = text};
      offsets_.clear();
      has_shape_ = false;
      field_ = Field::kNone;
    } else if (depth_ == kInTensor && !in_metadata()) {
      field_ = text == "dtype"          ? Field::kDtype
               : text == "shape"        ? Field::kShape
               : text == "data_offsets" ? Field::kOffsets
                                        : Field::kNone;
    }
    return true;
  }

  bool start_object(size_t /*size*/) {
    if (depth_ > kInHeader) other_value();
    ++depth_;
    return true;
  }
  bool end_object() {
    if (--depth_ == kInHeader && !in_metadata()) finish_tensor();
    return true;
  }
  bool start_array(size_t /*size*/) {
    if (depth_ == kInTensor && field_ == Field::kShape && !has_shape_) {
      has_shape_ = true;
    } else if (depth_ != kInTensor || field_ != Field::kOffsets) {
      other_value();
    }
    ++depth_;
    return true;
  }
  bool end_array() {
    --depth_;
    return true;
  }

  bool number_unsigned(uint64_t value) {
    if (depth_ != kInList || field_ == Field::kNone) return other_value();
    if (field_ == Field::kShape) {
      if (tensor_.shape.size() == kMaxTensorRank) reject(fmt::format("has more than {} dimensions", kMaxTensorRank));
      tensor_.shape.push_back(value);
    } else {
      if (offsets_.size() == 2 || value > kMaxOffset) reject("has invalid data_offsets");
      offsets_.push_back(value);
    }
    return true;
  }
  bool string(std::string& text) {
    if (depth_ != kInTensor || field_ != Field::kDtype) return other_value();
    tensor_.dtype = text;
    return true;
  }

  bool null() { return other_value(); }
  bool boolean(bool /*value*/) { return other_value(); }
  bool number_integer(int64_t /*value*/) { return other_value(); }
  bool number_float(double /*value*/, const std::string& /*text*/) { return other_value(); }
  bool binary(nlohmann::json::binary_t& /*value*/) { return other_value(); }
  bool parse_error(size_t position, const std::string& /*token*/, const std::exception& /*error*/) {
    fail_malformed(file_, fmt::format("its header is not valid JSON at byte {}", position));
  }

 private:
  enum class Field : uint8_t { kNone, kDtype, kShape, kOffsets };
  static constexpr size_t kInHeader = 1;
  static constexpr size_t kInTensor = 2;
  static constexpr size_t kInList = 3;

  bool in_metadata() const { return tensor_.name == std::string_view("__metadata__"); }

  [[noreturn]] void reject(std::string_view cause) const {
    fail_malformed(file_, fmt::format("tensor {} {}", quote(tensor_.name), cause));
  }

  // Only metadata and unknown fields may hold anything.
  bool other_value() const {
    if (depth_ < kInHeader) fail_malformed(file_, "its header is not a JSON object");
    if (depth_ == kInHeader && !in_metadata()) reject("is not described by an object");
    if (field_ == Field::kDtype) reject("has an invalid dtype");
    if (field_ == Field::kShape) reject("has an invalid shape");
    if (field_ == Field::kOffsets) reject("has invalid data_offsets");
    return true;
  }

  void finish_tensor() {
    if (element_bits(tensor_.dtype) == 0) reject(fmt::format("has the unknown dtype {}", quote(tensor_.dtype)));
    if (!has_shape_) reject("has no shape");
    if (offsets_.size() != 2 || offsets_[0] > offsets_[1]) reject("has invalid data_offsets");
    tensor_.offset = data_offset_ + offsets_[0];
    tensor_.size_bytes = offsets_[1] - offsets_[0];
    if (!size_fits_shape(tensor_)) {
      reject(fmt::format("has {} bytes, which does not fit its dtype {} and shape {}", tensor_.size_bytes,
                         quote(tensor_.dtype), format_shape(tensor_.shape)));
    }
    tensors_.push_back(std::exchange(tensor_, {}));
  }

  const File& file_;
  uint64_t data_offset_;
  std::vector<StoredTensor>& tensors_;

  size_t depth_ = 0;
  Field field_ = Field::kNone;
  StoredTensor tensor_;
  bool has_shape_ = false;
  std::vector<uint64_t> offsets_;
};

std::string read_header_text(const File& file) {
  uint64_t length = 0;
  const uint64_t file_bytes = file.size_bytes();
  if (file_bytes >= sizeof length) file.read_at(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > kMaxHeaderBytes) {
    fail_malformed(file, fmt::format("it claims a header of {}, over the limit of {}", format_bytes(length),
                                     format_bytes(kMaxHeaderBytes)));
  }
  if (file_bytes < sizeof length + length) {
    fail("{} is too short: it ends inside its header, after {} bytes; download or copy it again",
         quote_path(file.path()), file_bytes);
  }
  std::string text(length, '\0');
  file.read_at(sizeof length, std::as_writable_bytes(std::span(text)));
  return text;
}

void check_names(const File& file, const std::vector<StoredTensor>& tensors) {
  std::unordered_set<std::string_view> names(tensors.size());
  for (const StoredTensor& tensor : tensors) {
    if (!names.insert(tensor.name).second) fail_malformed(file, fmt::format("it lists {} twice", quote(tensor.name)));
  }
}

// `tensors` is in file order.
void check_ranges(const File& file, const std::vector<StoredTensor>& tensors) {
  const uint64_t file_bytes = file.size_bytes();
  const StoredTensor* previous = nullptr;
  for (const StoredTensor& tensor : tensors) {
    if (previous != nullptr && tensor.offset < previous->offset + previous->size_bytes) {
      fail_malformed(file, fmt::format("tensors {} and {} overlap", quote(previous->name), quote(tensor.name)));
    }
    if (tensor.offset + tensor.size_bytes > file_bytes) {
      fail("{} is too short: it has {} of {} bytes and ends before tensor {} does; download or copy it again",
           quote_path(file.path()), file_bytes, tensors.back().offset + tensors.back().size_bytes, quote(tensor.name));
    }
    previous = &tensor;
  }
}

}  // namespace

std::string format_shape(const std::vector<size_t>& shape) {
  std::string text;
  for (const size_t length : shape) text += fmt::format("{}{}", text.empty() ? "" : ", ", length);
  return "[" + text + "]";
}

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : SafetensorsFile(open_model_file(path)) {}

SafetensorsFile::SafetensorsFile(File file) : file_(std::move(file)) {
  const std::string text = read_header_text(file_);
  const uint64_t data_offset = sizeof(uint64_t) + text.size();
  HeaderReader reader(file_, data_offset, tensors_);
  nlohmann::json::sax_parse(text, &reader);

  const auto lies_before = [](const StoredTensor& left, const StoredTensor& right) {
    return std::tie(left.offset, left.size_bytes) < std::tie(right.offset, right.size_bytes);
  };
  if (!std::is_sorted(tensors_.begin(), tensors_.end(), lies_before)) {
    std::sort(tensors_.begin(), tensors_.end(), lies_before);
  }
  check_names(file_, tensors_);
  check_ranges(file_, tensors_);
  end_offset_ = tensors_.empty() ? data_offset : tensors_.back().offset + tensors_.back().size_bytes;
}

const StoredTensor& SafetensorsFile::tensor(std::string_view name) const {
  for (const StoredTensor& stored : tensors_) {
    if (stored.name == name) return stored;
  }
  fail("{} has no tensor {}; check that it is the right file", quote_path(file_.path()), quote(name));
}

bool SafetensorsFile::stores_elements_of(const StoredTensor& tensor, size_t size_bytes) {
  return element_bits(tensor.dtype) == 8 * size_bytes;
}

bool is_sound_shard(const std::filesystem::path& path) try {
  const SafetensorsFile file(File::open(path));
  return true;
} catch (const Error&) {
  return false;
}

}  // namespace millrace
