#pragma once

#include <string>

#include "measure/drive_survey.h"

namespace millrace {

// Tables and findings for a reader, with the limits for the released model.
std::string format_survey(const DriveSurvey& survey);

// The same as one line of JSON.
std::string format_survey_json(const DriveSurvey& survey);

// The shell command that places a model on these drives, with DIR for the model's folder.
std::string place_command(const DriveSurvey& survey);

}  // namespace millrace
