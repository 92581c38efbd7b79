# Apart from the tests, so that these loops are optimized.
add_library(backend_rig STATIC float64.cc operands.cc rig.cc)
target_link_libraries(backend_rig PUBLIC backend_support)

millrace_test(backend attention_test.cc experts_test.cc formats_test.cc product_test.cc rows_test.cc)
target_link_libraries(backend_test PRIVATE backend_rig)
