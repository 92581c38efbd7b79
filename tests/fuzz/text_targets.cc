// The parsers of text, requests and replies.
#include <nlohmann/json.hpp>

#include "app/apis/protocol.h"
#include "app/apis/reply_writer.h"
#include "app/apis/request_reader.h"
#include "app/http/multipart.h"
#include "app/options/config_file.h"
#include "app/server/batch_survey.h"
#include "support/files.h"
#include "targets.h"

namespace millrace {
namespace {

// Its first 256 ids are the bytes.
const Tokenizer& byte_tokenizer() {
  static const Tokenizer tokenizer = Tokenizer::load(golden_path("tiny"));
  return tokenizer;
}

// The first bytes stand for the markers.
constexpr std::string_view kReply =
    "hm\4think\5\3response\5hi é\4response\5\3tools\5\3call tool=\"f\" index=\"1\"\5\3argument key=\"a\" "
    "type=\"string\"\5"
    "x\"\4argument\5\3argument key=\"b\" type=\"number\"\5[1]\4argument\5\4call\5\3call tool=\"g\"\5\3json\5{}\4json\5"
    "\4call\5\4tools\5\4message\5";

// Gives its body in short parts, and keeps the answer.
struct Recording final : HttpExchange {
  explicit Recording(std::string_view its_body) : body(its_body) {}

  std::string client_address() const override { return "127.0.0.1"; }
  std::string_view method() const override { return "POST"; }
  std::string_view path() const override { return "/"; }
  std::optional<std::string_view> header(std::string_view /*name*/) const override { return std::nullopt; }
  std::optional<std::string_view> parameter(std::string_view /*name*/) const override { return std::nullopt; }
  std::string read_body_part() override {
    std::string part(body.substr(0, 7));
    body.remove_prefix(part.size());
    return part;
  }
  void add_header(std::string_view /*name*/, std::string_view /*value*/) override {}
  void respond(int /*status*/, std::string_view /*type*/, std::string_view bytes) override { answer = bytes; }
  void send_part(std::string_view /*type*/, std::string_view bytes) override { answer += bytes; }
  bool has_begun_answer() const override { return !answer.empty(); }
  void check_connection() override {}
  void confirm_delivery() override {}

  std::string_view body;
  std::string answer;
};

// Answers the request with this reply, whole and streamed.
void answer(Protocol& protocol, ApiRequest api_request, std::string_view reply, Recording& exchange,
            RequestMemory& memory) {
  if (api_request.prompts.empty() || std::any_of(api_request.prompts.begin(), api_request.prompts.end(),
                                                 [](const auto& each) { return each.ids.empty(); }))
    return;
  Job job(std::move(api_request), memory, 0);
  const std::vector<float> logits(byte_tokenizer().vocab_size());
  for (size_t choice = 0; choice < job.api_request().choices(); ++choice) {
    ReplyWriter writer(job, choice, byte_tokenizer(), 1);
    size_t position = job.api_request().prompt_of(choice).ids.size();
    for (const uint8_t byte : choice < 2 ? reply : "") {
      const TokenId token = byte < 6 ? 256 + byte : byte;
      if (position % 16 == 0) writer.on_prediction(position, token, logits);
      ++position;
      if (writer.wants_more()) writer.on_token(token);
    }
    job.finish(choice, writer.finish({}));
  }
  AnswerWriter out(exchange, job.api_request().streams ? AnswerWriter::Form::kEvents : AnswerWriter::Form::kJson);
  if (!job.api_request().streams) {
    protocol.whole(job, out);
    out.flush();
    return require(Object::accept(exchange.answer), "an answer is JSON");
  }
  protocol.begin(job, out);
  std::string content;
  for (const Delta& delta : job.wait(0).deltas) {
    require(!find_invalid_utf8(delta.event.text), "a delta is whole characters");
    if (delta.choice == 0 && delta.event.kind == ReplyEvent::Kind::kContent) content += delta.event.text;
    protocol.add(job, delta, out);
    protocol.keep_alive({}, out);
  }
  require(content == job.choices().front().message.content, "a stream adds up to the answer");
  protocol.end(job, out);
}

ServedModel blind_model() {
  constexpr size_t kContextTokens = 4096;
  ServedModel model{"model", byte_tokenizer(), byte_tokenizer().vocab_size(), kContextTokens, kContextTokens};
  model.images = std::make_shared<ImageReader>("/dev/null");
  return model;
}

void serve(const char* path, std::string_view body, std::string_view reply) {
  static RequestMemory memory(kGiB);
  const ServedModel model = blind_model();
  std::unique_ptr<Protocol> protocol = make_protocol(path, model);
  if (!protocol) protocol = make_ollama_protocol(model, path == std::string_view("/api/chat"));
  Recording exchange(body);
  RequestMemory::Lease lease(memory, RequestMemory::Use::kRequest);
  read_request(exchange, {model.context_tokens, byte_tokenizer().longest_token_bytes()}, lease,
               [&](const Field& fields) { answer(*protocol, protocol->read(fields), reply, exchange, memory); });
}

FuzzTarget request_target(const char* name, const char* path, const std::string& fields) {
  const std::string shared =
      R"(,"temperature":1,"top_p":0.5,"top_k":2,"seed":-1,"logit_bias":{"5":1},"model":"m","stream":)";
  return {name, {"{" + fields + shared + "true}", "{" + fields + shared + "false}"}, [path](std::string_view input) {
            serve(path, input, kReply);
          }};
}

void parse_reply(std::string_view input) {
  for (const char* path : {"/v1/chat/completions", "/v1/responses", "/v1/messages"}) {
    serve(
        path,
        fmt::format(
            R"({{"messages":[{{"role":"user"}}],"input":"","stop":["aab","éa"],"thinking":{{"type":"enabled"}},"stream":{}}})",
            input.size() % 2 == 0),
        input);
  }
}

void parse_batch(std::string_view input) {
  static RequestMemory memory(kGiB);
  const std::map<size_t, std::string_view> by_number = split_batch_lines(input);
  BatchLines lines{.text_of = [&](size_t number) { return std::string(by_number.at(number)); }};
  for (const auto& [number, line] : by_number) lines.numbers.push_back(number);
  const ServedModel model = blind_model();
  const BatchSurvey survey = survey_batch(lines, model, memory, [](size_t) {});
  if (!survey.bad_lines.empty()) throw Error(survey.bad_lines.front().message);
  require(survey.requests.size() == by_number.size(), "every line is run once");
}

void parse_tokenizer_file(const char* name, std::string_view input) {
  static const TemporaryFolder folder;
  for (const char* file : {"tiktoken.model", "tokenizer_config.json"})
    write_bytes(folder / file,
                std::string_view(file) == name ? std::string(input) : read_bytes(golden_path("tiny") / file));
  const Tokenizer tokenizer = Tokenizer::load(folder.path());
  constexpr std::string_view kText = "Hello, wörld<|open|>  aaaa\n";
  require(tokenizer.decode(tokenizer.encode(kText, true)) == kText, "a text comes back from its tokens");
}

void parse_options(std::string_view input) {
  static const TemporaryFolder folder;
  const DeclaredOptions declared = {{"run", {{"--system", {"TEXT"}}, {"--chat", {}}, {"--drive", {"DIR", true}}}},
                                    {"serve", {{"--port", {"N"}}}}};
  write_bytes(folder / "config.toml", input);
  for (const auto& [name, values] : read_config_file(folder / "config.toml", declared, "run", {}))
    require(values.size() <= 1 || declared.at("run").at(name).repeats, "an option has no more values than it takes");
}

}  // namespace

std::vector<FuzzTarget> text_targets() {
  return {
      {"ranks",
       {read_bytes(golden_path("tiny/tiktoken.model"))},
       [](std::string_view input) { parse_tokenizer_file("tiktoken.model", input); }},
      {"special_tokens",
       {read_bytes(golden_path("tiny/tokenizer_config.json"))},
       [](std::string_view input) { parse_tokenizer_file("tokenizer_config.json", input); }},
      {"form",
       {"--b\r\nContent-Disposition: form-data; name=purpose\r\n\r\nbatch\r\n--b\r\ncontent-disposition: form-data; "
        "name=\"file\"; filename=\"a;\\\".jsonl\"\r\nContent-Type: text/plain\r\n\r\n{}\r\n--b--\r\n"},
       [](std::string_view input) {
         for (const FormPart& part : parse_form("multipart/form-data; boundary=\"b\"", input))
           require(part.content.find("\r\n--b") == std::string_view::npos, "a part ends at the boundary");
       }},
      {"schema",
       {R"({"type":"object","properties":{"a":{"type":["string","null"],"pattern":"^a[^\\s]|b.$"},"b":{"$ref":"#/$defs/b"}},
        "required":["a"],"$defs":{"b":{"anyOf":[{"enum":["x",1]},{"items":{"$ref":"#"},"maxItems":2},{"minimum":1}]}}})"},
       [](std::string_view input) {
         const Json schema = parse_json(input, "the schema");
         call_format("f", Field(schema, "schema"), Strictness::kLenient);
         call_format("f", Field(schema, "schema"), Strictness::kStrict);
       }},
      {"batch",
       {R"({"custom_id":"a","method":"POST","url":"/v1/completions","body":{"prompt":"0123456789abcdefgh"}})"
        "\r\n\n"
        R"({"custom_id":"b","body":{"messages":[{"role":"user","content":"a"}]}})"},
       parse_batch},
      {"options",
       {"; a\nport = 1 # b\n[run]\nsystem = \"c#\\n\\\"\"\r\nCHAT=true\ndrive = [\n '~/d', # e\n \"f\",\n]\n"},
       parse_options},
      {"reply", {std::string(kReply), std::string(kReply) + "a"}, parse_reply},
      request_target("chat", "/v1/chat/completions",
                     R"("messages":[{"role":"developer","content":[{"type":"text","text":"a"}]},
        {"role":"assistant","reasoning_content":"r","tool_calls":[{"id":"1","function":{"name":"f","arguments":"{\"a\":1}"}}]},
        {"role":"tool","tool_call_id":"1","content":"b"}],"tools":[{"function":{"name":"f"}}],"n":2,"stop":["i e"],
        "tool_choice":{"function":{"name":"f"}},"response_format":{"type":"json_schema","json_schema":{"schema":{}}},
        "top_logprobs":2,"reasoning_effort":"medium","parallel_tool_calls":false,"stream_options":{"include_usage":true})"),
      request_target("completions", "/v1/completions",
                     R"("prompt":["aé",[1,300]],"echo":true,"logprobs":2,"n":2,"stop":"ls","max_tokens":0)"),
      request_target("responses", "/v1/responses", R"("instructions":"i","input":[{"role":"user","content":"a"},
        {"type":"reasoning","summary":[{"text":"r"}]},{"type":"function_call","call_id":"1","name":"f","arguments":"{}"},
        {"type":"function_call_output","call_id":"1","output":"b"}],"tools":[{"type":"function","name":"f","parameters":{}}],
        "tool_choice":{"name":"f"},"text":{"format":{"type":"json_schema","schema":{}}},"top_logprobs":1,"metadata":{"a":1})"),
      request_target("messages", "/v1/messages", R"("system":"s","messages":[{"role":"assistant","content":[
        {"type":"thinking","thinking":"t"},{"type":"tool_use","id":"1","name":"f","input":{}}]},{"role":"user","content":[
        {"type":"tool_result","tool_use_id":"1","content":"b"},{"type":"text","text":"a"}]}],"stop_sequences":["z"],
        "tools":[{"name":"f","input_schema":{}}],"tool_choice":{"type":"tool","name":"f"},
        "thinking":{"type":"enabled","budget_tokens":9},"output_config":{"format":{"schema":{}}})"),
      request_target("ollama_chat", "/api/chat", R"("messages":[{"role":"user","content":"a"},{"role":"assistant",
        "thinking":"t","tool_calls":[{"function":{"name":"f","arguments":{"a":1}}}]},{"role":"tool","tool_name":"f",
        "content":"b"}],"tools":[{"function":{"name":"f"}}],"think":"low","format":{"type":"object"},
        "options":{"num_predict":-1,"stop":["z"],"top_k":3})"),
      request_target("ollama_generate", "/api/generate", R"("prompt":"a","system":"s","format":"json","raw":false)"),
  };
}

}  // namespace millrace
