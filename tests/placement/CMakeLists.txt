# Placement is a part of the storage layer, with tests of its own.
add_library(millrace_placement ALIAS millrace_storage)
millrace_test(placement faults_test.cc open_test.cc place_test.cc planner_test.cc rig.cc scales_test.cc)
