target_sources(millrace_storage PRIVATE
  originals.cc
  pack_file.cc
  pack_search.cc
  packed_model.cc)
