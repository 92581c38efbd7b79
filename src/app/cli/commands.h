// Every command of the program.
#pragma once

#include "app/options/command_line.h"

namespace millrace {

std::unique_ptr<Command> make_run_command();
std::unique_ptr<Command> make_chat_command();
std::unique_ptr<Command> make_serve_command();
std::unique_ptr<Command> make_batch_command();
std::unique_ptr<Command> make_stored_command();
std::unique_ptr<Command> make_storage_command();
std::unique_ptr<Command> make_remove_command();
std::unique_ptr<Command> make_setup_command();
std::unique_ptr<Command> make_dspark_setup_command();
std::unique_ptr<Command> make_qwen_setup_command();
std::unique_ptr<Command> make_warm_command();
std::unique_ptr<Command> make_doctor_command();
std::unique_ptr<Command> make_plan_command();
std::unique_ptr<Command> make_place_command();
std::unique_ptr<Command> make_pack_command();
std::unique_ptr<Command> make_pack_spine_command();
std::unique_ptr<Command> make_int8_command();
std::unique_ptr<Command> make_index_command();
std::unique_ptr<Command> make_scales_command();
std::unique_ptr<Command> make_tokenize_command();
std::unique_ptr<Command> make_synth_command();
std::unique_ptr<Command> make_benchmark_command();
std::unique_ptr<Command> make_drives_command();
std::unique_ptr<Command> make_upgrade_command();
// `commands` is not read until this command runs, so the list may include this command.
std::unique_ptr<Command> make_completions_command(const std::span<const CommandEntry>& commands);

}  // namespace millrace
