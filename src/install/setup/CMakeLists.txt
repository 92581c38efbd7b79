millrace_layer(setup
  SOURCES
    background.cc deltafin_target.cc file_target.cc folder_setup.cc model_setup.cc placed_target.cc remote_layout.cc
    scan.cc setup.cc transfer.cc warming.cc
  USES packing)
