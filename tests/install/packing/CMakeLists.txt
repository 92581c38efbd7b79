millrace_test(packing converter_test.cc packs_test.cc ../placement/rig.cc)
target_link_libraries(packing_test PRIVATE model_support)
