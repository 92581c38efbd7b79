millrace_layer(grammar
  SOURCES character_set.cc pattern.cc reply_format.cc reply_guide.cc scalar_keywords.cc schema.cc shortest_value.cc
    value_grammar.cc
  USES text)
target_link_libraries(millrace_grammar PRIVATE xgrammar)
