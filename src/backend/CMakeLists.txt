pkg_check_modules(HWY REQUIRED IMPORTED_TARGET libhwy)

millrace_layer(backend
  SOURCES cpu/attention.cc cpu/cpu_backend.cc cpu/experts.cc cpu/kernels.cc cpu/multiplier.cc int8_rows.cc packed_bf16.cc
  USES base
  LIBRARIES PkgConfig::HWY)
