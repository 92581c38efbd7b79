#include "engine/time_left.h"

#include <gtest/gtest.h>

namespace millrace {
namespace {

// Three passes of ten layers. The first layer takes no time, and each other one a second.
TEST(TimeLeft, DoesNotCollapseAtTheStartOfEachPass) {
  TimeLeft time_left;
  EXPECT_DOUBLE_EQ(time_left.seconds_after_layer(5, 10, 3, 4), 20);
  EXPECT_DOUBLE_EQ(time_left.seconds_after_layer(10, 10, 3, 9), 18);
  EXPECT_NEAR(time_left.seconds_after_layer(1, 10, 2, 0), 18, 3);
  EXPECT_DOUBLE_EQ(time_left.seconds_after_layer(10, 10, 2, 9), 9);
  EXPECT_NEAR(time_left.seconds_after_layer(1, 10, 1, 0), 9, 2);
}

TEST(TimeLeft, ForgetsAPromptThatHasEndedOrWasDropped) {
  TimeLeft time_left;
  time_left.seconds_after_layer(10, 10, 1, 100);
  EXPECT_DOUBLE_EQ(time_left.seconds_after_layer(5, 10, 1, 1), 1);
  time_left.seconds_after_layer(10, 10, 5, 100);
  EXPECT_DOUBLE_EQ(time_left.seconds_after_layer(5, 10, 1, 1), 1);
}

}  // namespace
}  // namespace millrace
