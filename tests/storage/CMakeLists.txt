millrace_test(storage drive_test.cc rig.cc scale_codec_test.cc scheduler_test.cc stream_test.cc
  USES emulation synth)
