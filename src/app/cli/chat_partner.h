// What writes the replies of `chat`: an engine of its own, or a server.
#pragma once

#include "app/cli/server_client.h"

namespace millrace {

struct ChatTurn {
  ChatMessage reply;
  bool is_interrupted = false;
  bool has_tokens = false;
  std::string cut_note;                    // Why it ended early, if it did.
  std::unique_ptr<ResumableReply> record;  // Null if a server has it.
};

class ChatPartner {
 public:
  virtual ~ChatPartner() = default;

  virtual std::string description() const = 0;
  virtual StoredImage read_image(const std::filesystem::path& path) = 0;
  // Prints the reply as it comes. It calls `save` before the work begins.
  virtual ChatTurn answer(const StoredConversation& conversation, const std::function<void()>& save) = 0;
};

// It loads the model.
std::unique_ptr<ChatPartner> make_local_partner(GenerationOptions& options, WorkStore& store);
std::unique_ptr<ChatPartner> make_served_partner(ServerClient server);

}  // namespace millrace
