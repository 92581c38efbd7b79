millrace_layer(doctor
  SOURCES audit.cc doctor.cc group_checks.cc installation_checks.cc refill.cc
  USES engine setup)
