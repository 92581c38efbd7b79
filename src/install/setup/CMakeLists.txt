millrace_layer(setup
  SOURCES file_targets.cc folder_setup.cc model_setup.cc placed_target.cc setup.cc transfer.cc warming.cc
  USES packing)
