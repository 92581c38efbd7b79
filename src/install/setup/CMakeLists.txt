millrace_layer(setup
  SOURCES file_targets.cc folder_setup.cc model_setup.cc placed_target.cc setup.cc shares.cc transfer.cc warming.cc
  USES hosts packing)
