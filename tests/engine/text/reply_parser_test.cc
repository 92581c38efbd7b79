#include "engine/text/reply_parser.h"

#include "fixtures.h"

namespace millrace {
namespace {

using Kind = ReplyEvent::Kind;
using ::testing::FieldsAre;
using ::testing::IsEmpty;

struct Reply {
  ChatMessage message;
  std::vector<ReplyEvent> events;
  bool ended;
};

Reply parse_ids(const Tokenizer& tokenizer, const std::vector<TokenId>& ids, bool thinking) {
  ReplyParser parser(tokenizer, thinking);
  std::vector<ReplyEvent> events;
  for (const TokenId id : ids) {
    for (ReplyEvent& event : parser.push(id)) events.push_back(std::move(event));
  }
  for (ReplyEvent& event : parser.finish()) events.push_back(std::move(event));
  return {parser.message(), events, parser.ended()};
}

// In `output`, ( stands for <|open|>, ) for <|close|>, | for <|sep|> and $ for <|end_of_msg|>.
Reply parse(std::string_view output, bool thinking = true) {
  const ChatMarkers markers = ChatMarkers::of(byte_tokenizer());
  const std::vector<TokenId> marker_ids = {markers.open, markers.close, markers.separator, markers.end_of_message};
  std::vector<TokenId> ids;
  for (const char character : output) {
    const size_t marker = std::string_view("()|$").find(character);
    ids.push_back(marker == std::string_view::npos ? static_cast<uint8_t>(character) : marker_ids[marker]);
  }
  return parse_ids(byte_tokenizer(), ids, thinking);
}

std::string arguments_of(const std::string& body) {
  return parse("(tools|(call tool=\"f\"|" + body + ")call|").message.tool_calls.at(0).arguments;
}

// What a streaming client makes of the events must be the parser's own message.
void expect_events_to_add_up(const Reply& reply) {
  ChatMessage streamed;
  ToolCall call;
  for (const ReplyEvent& event : reply.events) {
    EXPECT_EQ(find_invalid_utf8(event.text), std::nullopt);
    if (event.kind == Kind::kReasoning) streamed.reasoning += event.text;
    if (event.kind == Kind::kContent) streamed.content += event.text;
    if (event.kind == Kind::kToolCallBegin) call = {event.call_id, event.text};
    if (event.kind == Kind::kToolCallArguments) call.arguments += event.text;
    if (event.kind == Kind::kToolCallEnd) {
      EXPECT_EQ(event.call_index, streamed.tool_calls.size());
      EXPECT_THAT(reply.message.tool_calls.at(event.call_index), FieldsAre(call.id, call.name, call.arguments));
      streamed.tool_calls.push_back(call);
    }
  }
  EXPECT_EQ(streamed.reasoning, reply.message.reasoning);
  EXPECT_EQ(streamed.content, reply.message.content);
  EXPECT_EQ(streamed.tool_calls.size(), reply.message.tool_calls.size());
}

ToolCall random_call(Random& random) {
  ToolCall call = {.name = "f" + random_text(random, 3)};
  if (random.below(5) == 0) {
    call.arguments = "[" + random_text(random, 5);
    return call;
  }
  const std::vector<std::string> values = {"1e2", "-0", "true", "null", "[1,2]", R"({"k" : "\u00e9"})"};
  call.arguments = "{";
  for (size_t left = random.below(4); left > 0; --left) {
    const std::string key = escape_json(random_text(random, 2));
    const std::string value =
        random.below(2) == 0 ? values[random.below(values.size())] : '"' + escape_json(random_text(random, 8)) + '"';
    call.arguments += fmt::format("\"{}\":{}{}", key, value, left > 1 ? "," : "");
  }
  call.arguments += "}";
  return call;
}

TEST(ReplyParser, ReadsAWholeTurn) {
  const Reply reply = parse(
      " Hm.\n)think|(response|世界 )response|(tools|\n(call tool=\"a&quot;&amp;quot;\" index=\"7\"| "
      "(argument key=\"s\" type=\"string\"|x\"\n)argument|\n(argument key=\"n\" type=\"array\"|[1,2])argument|)call|"
      "(call tool=\"b\" index=\"7\"|)call|)tools|)message|$ignored");
  EXPECT_TRUE(reply.ended);
  EXPECT_EQ(reply.message.role, Role::kAssistant);
  EXPECT_EQ(reply.message.reasoning, " Hm.\n");
  EXPECT_EQ(reply.message.content, "世界 ");
  ASSERT_THAT(reply.message.tool_calls,
              ElementsAre(FieldsAre(HasSubstr("call_"), "a\"&quot;", R"({"s": "x\"\n", "n": [1,2]})"),
                          FieldsAre(HasSubstr("call_"), "b", "{}")));
  EXPECT_NE(reply.message.tool_calls[0].id, reply.message.tool_calls[1].id);
  expect_events_to_add_up(reply);
}

TEST(ReplyParser, StreamsAStringArgumentAndDropsACallThatIsCutOff) {
  for (const std::string ending : {"", "$"}) {
    const Reply reply = parse("(tools|(call tool=\"f\"|(argument key=\"k\"|a\n" + ending);
    std::vector<std::string> texts;
    texts.reserve(reply.events.size());
    for (const ReplyEvent& event : reply.events) texts.push_back(event.text);
    EXPECT_THAT(texts, ElementsAre("f", "{\"k\": \"", "a", "\\n"));
    EXPECT_THAT(reply.message.tool_calls, IsEmpty());
    EXPECT_EQ(reply.ended, ending == "$");
  }
}

TEST(ReplyParser, ToleratesMissingRepeatedAndUnknownTags) {
  const Reply reply =
      parse("(think|a( response |b(em|c)em|)think|d(call|x(call tool=\"f\"|(argument key=\"k\"|v)tools|");
  EXPECT_EQ(reply.message.reasoning, "a");
  EXPECT_EQ(reply.message.content, "bcd");
  EXPECT_THAT(reply.message.tool_calls, ElementsAre(FieldsAre(HasSubstr("call_"), "f", R"({"k": "v"})")));
  EXPECT_EQ(parse("a)think|\nb c").message.content, "b c");
  EXPECT_EQ(parse("a)response|\n)message|", false).message.content, "a");
}

TEST(ReplyParser, ReadsEachKindOfValue) {
  EXPECT_EQ(arguments_of("(argument key=\"k\" type=\"number\"|1.50)argument|"), R"({"k": 1.50})");
  EXPECT_EQ(arguments_of("(argument key=\"k\" type=\"object\"|{\"a)argument|"), R"({"k": "{\"a"})");
  EXPECT_EQ(arguments_of("(argument key=\"a type=\"|1(argument type=\"null\" key=\"b\"|null"),
            R"({"a type=": "1", "b": null})");
  EXPECT_EQ(arguments_of("(json type=\"object\"|{\"a\":)json|"), "{\"a\":");
}

TEST(ReplyParser, LeaksNoMarkerOrTag) {
  EXPECT_EQ(parse("a|b)thi").message.reasoning, "ab");
  EXPECT_EQ(parse("a)thi$").message.reasoning, "a");
  EXPECT_EQ(parse("a(" + std::string(ReplyParser::kMaxTagBytes + 1, 'x') + "b").message.reasoning, "ab");
  const Reply reply = parse_ids(byte_tokenizer(), byte_tokenizer().encode("a[BOS]<|media_pad|>b[EOS]c", true), false);
  EXPECT_EQ(reply.message.content, "ab");
  EXPECT_TRUE(reply.ended);
}

TEST(ReplyParser, ReplacesACharacterThatIsCutShort) {
  const Reply reply = parse("a\xe4)think|(response|\xb8\xe4\xb8");
  EXPECT_EQ(reply.message.reasoning, "a\ufffd");
  EXPECT_EQ(reply.message.content, "\ufffd\ufffd");
}

TEST(ReplyParser, GivesAMessageThatRendersToTheSameIds) {
  Random random(2);
  for (const Tokenizer* tokenizer : available_tokenizers()) {
    for (int round = 0; round < 300; ++round) {
      ChatRequest request = {.messages = {{.content = "Hi"}}, .thinking = random.below(2) == 0};
      const auto prompt_size = static_cast<ptrdiff_t>(encode_chat(*tokenizer, request).size());
      ChatMessage turn = {
          .role = Role::kAssistant, .content = random_text(random, 8), .reasoning = random_text(random, 8)};
      for (size_t left = random.below(4); left > 0; --left) turn.tool_calls.push_back(random_call(random));
      request.messages.push_back(turn);
      request.add_generation_prompt = false;
      const std::vector<TokenId> ids = encode_chat(*tokenizer, request);

      const Reply reply = parse_ids(*tokenizer, {ids.begin() + prompt_size, ids.end()}, request.thinking);
      expect_events_to_add_up(reply);
      request.messages.back() = reply.message;
      ASSERT_EQ(encode_chat(*tokenizer, request), ids) << tokenizer->decode(ids);
    }
  }
}

TEST(ReplyParser, MakesSenseOfAnyOutput) {
  const std::vector<std::string> fragments = {"(",
                                              ")",
                                              "|",
                                              "\xe4",
                                              "\"",
                                              "7",
                                              "(think|",
                                              "(response|",
                                              "(tools|",
                                              ")tools|",
                                              ")message|",
                                              "(call|",
                                              ")call|",
                                              "(call tool=\"f\"|",
                                              "(call tool=\"g\"|",
                                              "(argument|",
                                              "(argument key=\"k\"|",
                                              ")argument|",
                                              "(json|",
                                              ")json|",
                                              "(argument key=\"n\" type=\"number\"|"};
  Random random(3);
  size_t calls_with_members = 0;
  for (int round = 0; round < 1000; ++round) {
    std::string output;
    for (int count = 0; count < 40; ++count) output += fragments[random.below(fragments.size())];
    SCOPED_TRACE(output);
    const Reply reply = parse(output);
    expect_events_to_add_up(reply);
    EXPECT_EQ((reply.message.reasoning + reply.message.content).find("<|"), std::string::npos);
    for (const ToolCall& call : reply.message.tool_calls) {
      if (call.arguments.find("\": ") == std::string::npos) continue;
      EXPECT_TRUE(is_json(call.arguments)) << call.arguments;
      ++calls_with_members;
    }
  }
  EXPECT_GT(calls_with_members, 100);
}

}  // namespace
}  // namespace millrace
