millrace_test(base base_test.cc)
