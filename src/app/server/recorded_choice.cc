#include "app/server/recorded_choice.h"

#include "base/checksum.h"

namespace millrace {

RecordedChoice::RecordedChoice(Job& job, size_t choice, const Tokenizer& tokenizer, size_t layers)
    : job_(job),
      choice_(choice),
      writer_(job, choice, tokenizer, layers, checksum_of(bytes_of(job.record->name() + std::to_string(choice)))) {}

void RecordedChoice::replay() {
  job_.record->read(choice_, tokens_.size(), [this](const RecordedStep& step) {
    if (is_finished_ || is_out_of_room()) return;
    writer_.restore_scores(step.scores);
    if (!step.finish_reason) return show_token(*step.token);
    Generation generation{tokens_, *step.finish_reason, {job_.api_request().prompt_of(choice_).ids.size()}};
    if (step.token) generation.ids.push_back(*step.token);
    show_end(generation);
  });
}

void RecordedChoice::on_token(TokenId token) {
  job_.record->write(choice_, tokens_.size(), {.token = token, .scores = writer_.next_scores()});
  show_token(token);
}

void RecordedChoice::finish(const Generation& generation) {
  RecordedStep end{.finish_reason = generation.finish_reason, .scores = writer_.next_scores()};
  if (generation.ids.size() > tokens_.size()) end.token = generation.ids.back();
  // Another attempt may have more room.
  if (!is_out_of_room()) job_.record->write(choice_, tokens_.size(), end);
  show_end(generation);
  if (job_.is_finished()) job_.record->mark_finished();
}

void RecordedChoice::show_token(TokenId token) {
  tokens_.push_back(token);
  writer_.on_token(token);
}

void RecordedChoice::show_end(const Generation& generation) {
  is_finished_ = true;
  job_.finish(choice_, writer_.finish(generation));
}

}  // namespace millrace
