#include "storage/hub/settings.h"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/system.h"
#include "base/units.h"
#include "storage/hub/repository.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMaxTokenBytes = 8 * kKiB;

bool is_offline() {
  const std::string value = lower_case(environment_variable("HF_HUB_OFFLINE").value_or("0"));
  return value != "0" && value != "false" && value != "no" && value != "off";
}

Url read_endpoint() {
  std::string text(trimmed(environment_variable("HF_ENDPOINT").value_or("https://huggingface.co")));
  while (text.ends_with('/')) text.pop_back();
  const std::optional<Url> endpoint = Url::parse(text);
  // The value may hold a password, so it is not repeated.
  if (!endpoint || text.find_first_of("?#") != std::string::npos) {
    fail(
        "HF_ENDPOINT is not a plain http or https URL; give it as https://host or https://host/path, with no "
        "password or query");
  }
  return *endpoint;
}

std::optional<fs::path> path_variable(const char* name) {
  const std::optional<std::string> value = environment_variable(name);
  const std::optional<std::string> home = environment_variable("HOME");
  if (value && home && value->starts_with("~/")) return fs::path(*home) / value->substr(2);
  return value;
}

std::optional<fs::path> token_path() {
  if (auto path = path_variable("HF_TOKEN_PATH")) return path;
  if (const auto folder = path_variable("HF_HOME")) return *folder / "token";
  if (const auto cache = path_variable("XDG_CACHE_HOME")) return *cache / "huggingface/token";
  if (const auto home = path_variable("HOME")) return *home / ".cache/huggingface/token";
  return std::nullopt;
}

HubToken token_in(std::string_view text, const std::string& source) {
  const std::string_view token = trimmed(text);
  if (token.empty()) return {};
  if (token.size() > kMaxTokenBytes || !std::ranges::all_of(token, [](char c) { return c > ' ' && c < '\x7f'; })) {
    fail("the token in {} is too long, or has spaces, control characters or others outside ASCII; copy it again",
         source);
  }
  return {std::string(token), source};
}

std::string first_variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const auto value = environment_variable(name)) return *value;
  }
  return "";
}

}  // namespace

HubSettings read_hub_settings() {
  if (is_offline()) throw HubUnreachable("HF_HUB_OFFLINE forbids the use of the network; unset it");
  HubSettings settings{.endpoint = read_endpoint()};
  if (!environment_variable("http_proxy")) settings.http_proxy = first_variable({"HTTP_PROXY"});
  settings.ca_bundle = first_variable({"CURL_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"});
  settings.ca_folder = first_variable({"SSL_CERT_DIR"});
  // REQUESTS_CA_BUNDLE may name a folder.
  if (std::error_code ignored; fs::is_directory(settings.ca_bundle, ignored)) {
    settings.ca_folder = std::exchange(settings.ca_bundle, "");
  }
  if (const auto timeout = environment_variable("HF_HUB_DOWNLOAD_TIMEOUT")) {
    const uint64_t seconds = parse_whole(*timeout).value_or(0);
    if (seconds == 0) fail("HF_HUB_DOWNLOAD_TIMEOUT is {}; give whole seconds, at least 1", quote(*timeout));
    settings.stall_seconds = static_cast<double>(seconds);
  }
  return settings;
}

HubToken read_hub_token() {
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    if (HubToken token = token_in(environment_variable(name).value_or(""), name); !token.text.empty()) return token;
  }
  std::error_code ignored;
  const std::optional<fs::path> path = token_path();
  if (!path || !fs::exists(*path, ignored)) return {};
  return token_in(read_text_file(*path, kMaxTokenBytes), quote_path(*path));
}

namespace {

// A login may be halfway through writing its file.
HubToken read_token_or_none() try { return read_hub_token(); } catch (const Error&) {
  return {};
}

}  // namespace

std::string HubTokens::in_use() const {
  const std::lock_guard lock(mutex_);
  return in_use_;
}

std::optional<std::string> HubTokens::next_after(std::span<const std::string> refused) {
  // A file that changes at every look must not keep a request going for ever.
  constexpr size_t kMostTokens = 3;
  const auto is_untried = [&](const std::string& text) { return std::ranges::find(refused, text) == refused.end(); };
  const HubToken now = read_token_or_none();
  if (!now.text.empty() && is_untried(now.text) && refused.size() < kMostTokens) {
    const std::lock_guard lock(mutex_);
    std::erase_if(known_, [&](const HubToken& known) { return known.text == now.text; });
    known_.push_back(now);
    return now.text;
  }
  if (is_untried("")) return "";
  return std::nullopt;
}

bool HubTokens::adopt(const std::string& accepted) {
  const std::lock_guard lock(mutex_);
  return std::exchange(in_use_, accepted) != accepted;
}

std::string HubTokens::source() const {
  const std::lock_guard lock(mutex_);
  return known_.back().source;
}

bool HubTokens::any_appears_in(std::string_view text) const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(known_, [&](const HubToken& known) {
    return !known.text.empty() && text.find(known.text) != std::string_view::npos;
  });
}

}  // namespace millrace
