millrace_layer(upgrade
  SOURCES process.cc upgrade.cc
  USES base)
