// What needs no server. The Python tests have the rest.

#include <gtest/gtest.h>

#include "base/file.h"
#include "storage/hub/names.h"
#include "storage/hub/repository.h"
#include "storage/hub/url.h"

namespace millrace {
namespace {

Url url(const std::string& text) { return Url::parse(text).value_or(Url{}); }

TEST(Digester, KnowsSha256AndGitBlobIds) {
  // As sha256sum and git hash-object give them.
  for (const char* digest : {"ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
                             "f2ba8f84ab5c1bce84a7b441cb1959cfc7093b7f"}) {
    Digester first({"file", 3, digest});
    first.update(bytes_of("a"));
    EXPECT_FALSE(first.matches());
    Digester moved = std::move(first);
    moved.update(bytes_of("bc"));
    EXPECT_TRUE(moved.matches());
    EXPECT_TRUE(moved.matches());
    moved.update(bytes_of("d"));
    EXPECT_FALSE(moved.matches());
  }
}

TEST(Digester, RefusesOtherDigests) {
  for (const std::string& digest : {std::string(), std::string(41, 'a'), std::string(64, 'A')}) {
    EXPECT_THROW(Digester({"file", 3, digest}), Error);
  }
}

TEST(Names, RepositoriesAndRevisionsCannotChangeAUrl) {
  for (const char* name : {"", "/", "a/", "a/b/c", "../b", "a/..", "a/b?c", "a b/c", "https://a", "a/b\n"}) {
    EXPECT_THROW(Repository(name, "main"), Error) << name;
  }
  for (const char* revision : {"", ".", "..", "a/../b", "a b", "a\r\nb"}) {
    EXPECT_THROW(Repository("a/b", revision), Error) << revision;
  }
  EXPECT_NO_THROW(Repository("Qwen/Qwen3-0.6B-Base", "refs/pr/1"));
  EXPECT_NO_THROW(Repository("gpt2", "v1.0"));
}

TEST(Names, OrdinaryPathsAreSafe) {
  for (const char* path : {".gitattributes", "a/b/c.json", "a..b", "with space", "模型/é£.txt"}) {
    EXPECT_TRUE(is_safe_path(path)) << path;
  }
}

TEST(Url, AnOriginIsSchemeHostAndPort) {
  EXPECT_EQ(url("HTTPS://Hub.Example/a").origin, "https://hub.example:443");
  EXPECT_EQ(url("https://hub.example:443").origin, "https://hub.example:443");
  EXPECT_EQ(url("http://hub.example:443").origin, "http://hub.example:443");
  EXPECT_EQ(url("http://[::1]:81/a").origin, "http://[::1]:81");
}

TEST(Url, FollowsEveryFormOfLocation) {
  const Url base = url("https://hub.example/a/b/c?old=1");
  const auto follow = [&](const char* location) { return base.follow(location).value_or(Url{}).text; };
  EXPECT_EQ(follow("https://cdn.example/x/../%7e?b=%2F&a=~"), "https://cdn.example/x/../%7e?b=%2F&a=~");
  EXPECT_EQ(follow("//cdn.example/x"), "https://cdn.example/x");
  EXPECT_EQ(follow("/x?next=https://y"), "https://hub.example/x?next=https://y");
  EXPECT_EQ(follow("../d?e=%2F"), "https://hub.example/a/d?e=%2F");
  EXPECT_EQ(follow("?new=2"), "https://hub.example/a/b/c?new=2");
  for (const char* refused : {"", "file:///x", "ftp://cdn.example/x", "https://hub.example@cdn.example/", "https://"}) {
    EXPECT_EQ(follow(refused), "") << refused;
  }
}

}  // namespace
}  // namespace millrace
