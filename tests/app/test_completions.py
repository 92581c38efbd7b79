"""Each real shell loads its script, and is asked what it would offer."""

import re
import shlex
import shutil
import subprocess

import pytest
from harness import PATIENCE_SECONDS, environment, millrace, refusal

# Zsh completes only in its line editor, so a second one runs on a terminal, with a compadd that records its matches.
ZSH_SETUP = """
fpath=($PWD/scripts $fpath); autoload compinit; compinit -D -u
compadd() {
  local -a found
  [[ ${@[1,(i)(-|--)]} == *-(O|A|D)\\ * ]] || { builtin compadd -O found "$@"; print -rl -- $found >>$ANSWER }
  builtin compadd "$@"
}
finish() { BUFFER=; print fini''shed }; zle -N finish; bindkey -e; bindkey '^T' finish; unsetopt auto_list
zle-line-init() { print rea''dy }; zle -N zle-line-init
"""
ZSH_DRIVER = """
zmodload zsh/zpty; export ANSWER=$PWD/scripts/answer
zpty inner zsh -f -i; zpty -w inner 'source scripts/setup'; zpty -r inner text '*ready*'
for line in "$@"; do
  : >$ANSWER; zpty -w -n inner "$line"$'\\t\\x14'; zpty -r inner text '*finished*'; cat $ANSWER; print '==='
done
zpty -d inner
"""


def bash_question(line):
    words = shlex.join(re.findall("=|[^ =]+", line) + [""] * line.endswith(" "))
    return (
        f'COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _millrace; printf "%s\\n" "${{COMPREPLY[@]}}"'
    )


@pytest.fixture(params=["bash", "zsh", "fish"])
def offers(request, tmp_path):
    """Gives the set of words that the shell offers for each line."""
    shell = request.param
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts" / "_millrace").write_bytes(millrace("completions", shell).stdout)
    (tmp_path / "scripts" / "setup").write_text(ZSH_SETUP)
    (tmp_path / "my folder").mkdir()
    (tmp_path / "my file").touch()

    def ask(*lines):
        lines = [f"millrace {line}" for line in lines]
        if shell == "zsh":
            words = ["zsh", "-f", "-c", ZSH_DRIVER, "zsh", *lines]
        else:
            questions = [bash_question(line) if shell == "bash" else f"complete -C '{line}'" for line in lines]
            words = [shell, "-c", "; ".join(["source scripts/_millrace", *(f"{q}; echo ===" for q in questions)])]
        env = environment(HOME=str(tmp_path / "scripts"), TERM="xterm")
        process = subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
        assert (process.returncode, process.stderr) == (0, "")
        # Without what the shells add: descriptions, the option before "=", quoting and a folder's slash.
        return [
            {re.sub(r"\t.*|^--[\w-]+=(?=.)|\\|/", "", word) for word in answer.splitlines() if word}
            for answer in process.stdout.split("===\n")[:-1]
        ]

    return ask


def help_of(*command):
    return millrace(*command, "--help").stdout.decode()


def test_offers_every_command_and_option_of_the_help(offers):
    commands = re.findall(r"^  ([a-z][\w-]*)", help_of().lower().split("subcommands:")[-1], re.MULTILINE)
    assert {"run", "upgrade", "completions"} <= set(commands)
    assert offers("", "--v") == [set(commands), {"--version"}]
    option = re.compile(r"^(?:  -\w, *| {2,10})(--[\w-]+)", re.MULTILINE)  # Each release of CLI11 has its own columns.
    declared = [set(option.findall(help_of(command))) for command in commands]
    assert offers(*(f"{command} --" for command in commands)) == declared


def test_offers_values_by_their_kind(offers):
    cases = {
        "run --model-root my": {"my folder"},
        "run --model-root=my": {"my folder"},
        "run --stats --prompt-file my": {"my folder", "my file"},
        "run --prompt my": set(),
        "run --prompt drives --max-n": {"--max-new"},
        "drives scripts my": {"my folder"},
        "completions ": {"bash", "zsh", "fish"},
    }
    assert dict(zip(cases, offers(*cases), strict=True)) == cases


def test_refuses_another_shell():
    assert "'csh' is not bash, zsh or fish" in refusal("completions", "csh", status=2)
    assert "SHELL is required" in refusal("completions", status=2)
