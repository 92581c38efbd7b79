millrace_layer(text
  SOURCES
    characters.cc chat_format.cc chat_request.cc json.cc json_field.cc json_reader.cc pieces.cc rank_table.cc
    reply_parser.cc tokenizer.cc utf8.cc
  USES base)
