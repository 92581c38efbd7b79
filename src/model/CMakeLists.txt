millrace_layer(model
  SOURCES branches.cc model.cc recent_entries.cc sequence.cc sparse_attention.cc state_relay.cc trunk.cc vision_tower.cc
  USES executor)
