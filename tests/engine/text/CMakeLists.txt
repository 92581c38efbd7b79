millrace_test(text chat_test.cc json_test.cc reply_parser_test.cc tokenizer_test.cc)
