#pragma once

#include <nlohmann/json_fwd.hpp>
#include <span>

#include "engine/scheduler.h"

// The same counters for people and for programs.
namespace millrace {

// The lines of --stats.
void print_stats(const Engine& engine, const Generation& generation);

// Where a phase's time went and what it read, a line each.
std::vector<std::string> phase_lines(const PhaseStats& phase, std::span<const DriveInfo> drives);
nlohmann::ordered_json phase_json(const PhaseStats& phase, std::span<const DriveInfo> drives);

nlohmann::ordered_json stats_json(const GenerationStats& stats, std::span<const DriveInfo> drives);

// The fields "spine" and "exact".
nlohmann::ordered_json trunk_form_json(MatrixForm form);

// In ASCII, with a newline. Bytes of a path that are not UTF-8 become U+FFFD.
std::string json_line(const nlohmann::ordered_json& value);

}  // namespace millrace
