#include "app/http/multipart.h"

#include "base/error.h"
#include "base/units.h"

namespace millrace {
namespace {

constexpr size_t kMaxFormParts = 32;
constexpr size_t kMaxPartHeadBytes = 8 * kKiB;
constexpr size_t kMaxBoundaryBytes = 200;
constexpr std::string_view kLineEnd = "\r\n";

// The value of `name` in a header such as: form-data; name="file"; filename="a;b.jsonl".
std::string parameter_in(std::string_view header, std::string_view name) {
  for (size_t at = header.find(';'); at != std::string_view::npos; at = header.find(';', at)) {
    const size_t equals = header.find('=', at);
    if (equals == std::string_view::npos) break;
    const std::string key = lower_case(trimmed(header.substr(at + 1, equals - at - 1)));
    const bool is_quoted = header.substr(equals + 1).starts_with('"');
    std::string value;
    for (at = equals + (is_quoted ? 2 : 1); at < header.size() && header[at] != (is_quoted ? '"' : ';'); ++at) {
      if (is_quoted && header[at] == '\\' && at + 1 < header.size()) ++at;
      value += header[at];
    }
    if (key == name) return is_quoted ? value : std::string(trimmed(value));
  }
  return "";
}

FormPart read_form_part(std::string_view text) {
  const size_t head_bytes = text.substr(0, kMaxPartHeadBytes).find("\r\n\r\n");
  if (head_bytes == std::string_view::npos) fail("a part of the form has no end to its headers; check the client");
  const std::string_view head = text.substr(0, head_bytes);
  const size_t start = lower_case(head).find("\r\ncontent-disposition:");
  if (start == std::string::npos) fail("a part of the form has no name; check the client");
  const std::string_view disposition = head.substr(start, head.find(kLineEnd, start + 1) - start);
  return {parameter_in(disposition, "name"), parameter_in(disposition, "filename"), text.substr(head_bytes + 4)};
}

}  // namespace

std::vector<FormPart> parse_form(std::string_view content_type, std::string_view body) {
  const std::string boundary = parameter_in(content_type, "boundary");
  if (!lower_case(content_type).starts_with("multipart/form-data") || boundary.empty() ||
      boundary.size() > kMaxBoundaryBytes)
    fail("the body is not a form; send it as multipart/form-data");
  const std::string delimiter = "\r\n--" + boundary;
  const std::string_view first = std::string_view(delimiter).substr(kLineEnd.size());
  const auto take_until_delimiter = [&] {
    const size_t end = body.find(delimiter);
    if (end == std::string_view::npos) fail("the form ends early; send it again");
    const std::string_view taken = body.substr(0, end);
    body.remove_prefix(end + delimiter.size());
    return taken;
  };
  body.starts_with(first) ? body.remove_prefix(first.size()) : static_cast<void>(take_until_delimiter());
  std::vector<FormPart> parts;
  while (!body.starts_with("--")) {
    if (parts.size() == kMaxFormParts) fail("the form has more than {} parts; send one file", kMaxFormParts);
    parts.push_back(read_form_part(take_until_delimiter()));
  }
  return parts;
}

}  // namespace millrace
