millrace_layer(doctor
  SOURCES audit.cc doctor.cc installation_checks.cc refill.cc
  USES engine setup)
