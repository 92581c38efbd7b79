millrace_test(checkpoint catalogue_test.cc config_test.cc synth_test.cc
  USES synth)
