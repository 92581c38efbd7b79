millrace_layer(synth
  SOURCES synth.cc synth_folder.cc synth_plan.cc synth_text.cc synth_weights.cc
  USES checkpoint)
