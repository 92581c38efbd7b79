millrace_layer(synth
  SOURCES synth.cc synth_text.cc synth_weights.cc
  USES checkpoint)
