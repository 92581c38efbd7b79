// For `run` and `chat`: having a running server write the reply, in place of an engine of their own.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "app/cli/generation_options.h"
#include "app/cli/reply_printer.h"
#include "engine/replies/conversation.h"

namespace millrace {

struct ServedReply {
  ChatMessage message;
  FinishReason finish_reason = FinishReason::kInterrupted;
  size_t tokens = 0;
};

// Ctrl-C ends a reply as interrupted. Any other failure is an Error.
class ServerClient {
 public:
  // It checks that the server answers, and takes the key.
  ServerClient(std::string url, std::string api_key, const GenerationOptions& options);

  const std::string& model_name() const { return model_name_; }
  std::string description() const { return fmt::format("{} on the server at {}", model_name_, url_); }
  // Both print the reply as it comes.
  ServedReply answer(const StoredConversation& conversation) const;
  // `prompt` is a text, or an array of ids.
  ServedReply continue_text(const nlohmann::json& prompt, size_t max_tokens) const;

 private:
  ServedReply stream(std::string_view path, nlohmann::json body) const;
  nlohmann::json get(std::string_view path) const;
  void show_waiting() const;

  std::string url_;
  std::string api_key_;
  const GenerationOptions& options_;
  std::string model_name_;
};

class ServerChoice {
 public:
  void declare(Options& options);
  // `local_option` names one that was given and needs an engine in this process, if there is any.
  void check(const GenerationOptions& options, std::string_view local_option = {}) const;
  // Nothing if this process is to load the model.
  std::optional<ServerClient> connect(const GenerationOptions& options, std::string_view local_option = {}) const;

 private:
  std::optional<std::string> url_;
  bool is_auto_ = false;
  std::string api_key_;
};

// Before a command loads the model.
void mention_running_server(const GenerationOptions& options, std::string_view local_option = {});

}  // namespace millrace
