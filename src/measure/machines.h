// Machines that people own or think of buying, from their makers' figures.
#pragma once

#include "measure/floor.h"

namespace millrace {

struct NamedMachine {
  std::string_view name;
  std::string_view title;
  MemoryBudgets budgets;
  Ceilings ceilings;  // The part of its makers' peaks that a measurement would show.
  double further_drive_bytes_per_second = 0;
};

std::span<const NamedMachine> named_machines();
// In any letter case, and with or without its dashes. The Error lists the names.
const NamedMachine& find_machine(std::string_view name);

}  // namespace millrace
