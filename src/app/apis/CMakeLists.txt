millrace_layer(apis
  SOURCES
    anthropic.cc chat_intent.cc client_content.cc foreign_fields.cc job.cc ollama.cc openai.cc openai_chat_request.cc
    openai_responses.cc protocol.cc reply_writer.cc request_reader.cc resources.cc responses_request.cc
    stored_response.cc
  USES http replies
  LIBRARIES nlohmann_json::nlohmann_json)
