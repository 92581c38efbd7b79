millrace_test(storage drive_test.cc rig.cc scheduler_test.cc stream_test.cc)
