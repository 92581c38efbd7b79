millrace_layer(placement
  SOURCES
    compaction.cc copier.cc drive_choice.cc drive_space.cc index.cc mover.cc place.cc placement_files.cc planner.cc
    reservation.cc restore.cc scale_survey.cc shares.cc
  USES inventory)
