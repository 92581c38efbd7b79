millrace_layer(placement
  SOURCES drive_choice.cc drive_space.cc mover.cc place.cc placement_files.cc planner.cc reservation.cc
  USES inventory)
