millrace_test(base base_test.cc control_groups_test.cc)
