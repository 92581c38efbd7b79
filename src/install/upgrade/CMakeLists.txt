millrace_layer(upgrade
  SOURCES checkout.cc process.cc upgrade.cc
  USES base)
