millrace_layer(doctor
  SOURCES extent_audit.cc file_audit.cc findings.cc installation_checks.cc refill.cc runtime_checks.cc
  USES engine setup)
