millrace_test(placement faults_test.cc open_test.cc place_test.cc planner_test.cc rig.cc scales_test.cc
  USES emulation synth)
