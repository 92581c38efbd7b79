// What every API must provide: reading its requests, and writing its answers piece by piece.
#pragma once

#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <span>

#include "app/apis/job.h"
#include "app/http/http_server.h"
#include "engine/images/image_reader.h"
#include "engine/text/json.h"
#include "engine/text/tokenizer.h"

namespace millrace {

using Object = nlohmann::ordered_json;

// Sends an answer's JSON in pieces as it is spelled. Logprobs take hundreds of times more memory as a tree or a text
// than as numbers, so a value has a gap for what may be large, which is filled when the writer gets there.
class AnswerWriter {
 public:
  // What a writer holds at most, with the copy that is being sent.
  static constexpr uint64_t kMostHeldBytes = 192 * kKiB;

  enum class Form : uint8_t { kJson, kEvents, kLines };
  // Writes one value in place of gap(number).
  using Fill = std::function<void(size_t number)>;

  static Object gap(size_t number = 0);

  AnswerWriter(AnswerSink& sink, Form form) : sink_(sink), form_(form) {}

  void value(const Object& value, const Fill& fill = {});
  void list(size_t count, const std::function<void(size_t index)>& write_item);
  // One string: the text of the ids, without those that the tokenizer lacks, and then `rest`.
  void decoded(const Tokenizer& tokenizer, std::span<const TokenId> ids, std::string_view rest = {});

  void data_event(const Object& value, const Fill& fill = {});
  // Named by its "type".
  void named_event(const Object& value, const Fill& fill = {});
  void line(const Object& value, const Fill& fill = {});
  void raw(std::string_view bytes);

  // Of all that was written, sent or not.
  uint64_t written_bytes() const { return written_bytes_; }
  // Sends the events so far, or the end of the JSON.
  void flush();

 private:
  std::string_view content_type() const;
  void string(std::string_view text);
  void escaped(std::string_view text);
  std::string spelled(const Object& scalar) const;

  AnswerSink& sink_;
  Form form_;
  std::string piece_;
  uint64_t written_bytes_ = 0;
};

// Collects an answer.
struct TextSink final : AnswerSink {
  void respond(int /*status*/, std::string_view /*type*/, std::string_view body) override { text += body; }
  void send_part(std::string_view /*type*/, std::string_view bytes) override { text += bytes; }
  bool has_begun_answer() const override { return !text.empty(); }

  std::string text;
};

std::string json_text(const std::function<void(AnswerWriter& out)>& write);

struct ServedModel {
  std::string name;
  const Tokenizer& tokenizer;
  size_t vocab_size = 0;
  size_t max_positions = 0;
  size_t context_tokens = 0;  // As many of those as the memory holds.
  SamplingAdvice sampling;
  std::shared_ptr<GrammarLibrary> grammars = std::make_shared<GrammarLibrary>(tokenizer);
  WorkStore* store = nullptr;  // Where earlier responses are found.
  std::string identity;        // From identify_model().
  ModelFamily family = ModelFamily::kK3;
  std::shared_ptr<ImageReader> images;
  RequestMemory* memory = nullptr;  // What pictures are decoded within.
};

// One request in one API's spelling. A stream is begin(), any of add() and keep_alive(), then end() or fail().
class Protocol {
 public:
  virtual ~Protocol() = default;

  // Throws an Error that names the field.
  virtual ApiRequest read(const Field& body) = 0;
  // The answer, if it is not streamed.
  virtual void whole(const Job& job, AnswerWriter& out) = 0;

  virtual void begin(const Job& job, AnswerWriter& out) = 0;
  virtual void add(const Job& job, const Delta& delta, AnswerWriter& out) = 0;
  // A valid event that shows nothing. Some clients do not count a comment as a sign of life.
  virtual void keep_alive(const std::optional<PromptProgress>& progress, AnswerWriter& out) = 0;
  virtual void end(const Job& job, AnswerWriter& out) = 0;
  virtual void fail(const HttpError& error, AnswerWriter& out) = 0;

  // Whether keep_alive() shows the progress, and so is wanted often.
  virtual bool shows_progress() const { return false; }
  virtual AnswerWriter::Form stream_form() const { return AnswerWriter::Form::kEvents; }
};

// OpenAI's Responses API, whose answers can be stored.
class ResponseProtocol : public Protocol {
 public:
  // After read(). `on_end` is called once the response is final, before the client is told so.
  virtual void store_as(const StoredItem& item, std::function<void()> on_end) = 0;
  // It has gaps, which write() fills.
  virtual const Object& response() const = 0;
  virtual void write(const Object& part_of_response, AnswerWriter& out) const = 0;
};

// The protocol of a path, or null.
std::unique_ptr<Protocol> make_protocol(std::string_view path, const ServedModel& model);
std::unique_ptr<ResponseProtocol> make_response_protocol(const ServedModel& model);

std::unique_ptr<Protocol> make_openai_chat(const ServedModel& model);
std::unique_ptr<Protocol> make_openai_completions(const ServedModel& model);
std::unique_ptr<Protocol> make_anthropic_messages(const ServedModel& model);

std::unique_ptr<Protocol> make_ollama_protocol(const ServedModel& model, bool is_chat);

Object progress_object(const PromptProgress& progress);
Object openai_error(const HttpError& error);
Object anthropic_error(const HttpError& error);
Object ollama_error(const HttpError& error);

// The rest is what the protocols share.

std::string spell(const Object& value);
Object object_of(const Json& value);
// For APIs whose calls must hold an object, whatever the model wrote.
Object arguments_object(const std::string& arguments);

// The name that the request gave, since some clients compare it with the answer's.
std::string read_model_name(const Field& body, const ServedModel& model);
// Sampling, penalties, bias, `stream` and `store`, by the names that all APIs share.
ApiRequest read_sampling(const Field& body, const ServedModel& model);
std::vector<TokenId> read_token_ids(const Field& list, size_t vocab_size);
std::vector<std::string> read_stop_texts(const Field& stop);
// -1 is none.
std::optional<size_t> read_token_limit(const Field& limit);

// What a stream would have brought, in fewer pieces.
std::vector<Delta> deltas_of(const Choice& choice);

// The body of POST /v1/messages, and of /v1/messages/count_tokens.
ApiRequest read_anthropic_request(const Field& body, const ServedModel& model);

}  // namespace millrace
