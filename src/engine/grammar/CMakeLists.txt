millrace_layer(grammar
  SOURCES pattern.cc reply_format.cc reply_guide.cc schema.cc value_grammar.cc
  USES text)
target_link_libraries(millrace_grammar PRIVATE xgrammar)
