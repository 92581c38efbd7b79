millrace_layer(text
  SOURCES
    chat_format.cc chat_request.cc json.cc json_reader.cc pieces.cc reply_parser.cc thinking_budget.cc tokenizer.cc
    utf8.cc
  USES base)
