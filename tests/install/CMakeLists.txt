millrace_test(install
  SOURCES
    histories/histories_test.cc histories/household.cc histories/hub_process.cc histories/writers_test.cc
    packing/converter_test.cc packing/packs_test.cc
    placement/faults_test.cc placement/open_test.cc placement/place_test.cc placement/planner_test.cc placement/rig.cc
    placement/scales_test.cc
  LIBRARIES millrace_doctor model_support)
