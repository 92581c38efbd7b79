// What a user types into `chat`.
#pragma once

#include <array>
#include <filesystem>
#include <optional>

#include "app/terminal/line_editor.h"

namespace millrace {

inline constexpr std::array<std::string_view, 8> kChatCommands = {"/clear", "/exit", "/file", "/help",
                                                                  "/image", "/quit", "/save", "/undo"};

// Joins the lines that end in a backslash. Gives nothing at the end of the input. Without an editor it reads a pipe.
std::optional<std::string> read_chat_message(LineEditor* editor);

struct TypedCommand {
  std::string name;  // In lower case, with its slash. It may be unknown.
  std::string argument;
};

// Nothing for a message to the model, which may well begin with a path or a comment.
std::optional<TypedCommand> as_chat_command(std::string_view message);

// For a path as it is typed, or dropped onto a terminal.
std::filesystem::path typed_path(std::string_view typed);

}  // namespace millrace
