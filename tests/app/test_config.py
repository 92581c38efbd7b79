"""Options that stand in a file."""

import json

import pytest
from harness import TINY, millrace, refusal, run_json
from servers import DEMO, served

RATES = "drive-rates = 7\nmemory-rate = 9\narithmetic-rate = 1\ndevice = cpu\n"
CLEAN = f'model-root = "{TINY}"\n{RATES}memory = "1GB"\n\n[plan]\ncontext = 33\njson = true\n[serve]\nport = 1\n'


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        path = tmp_path / ".config" / "millrace" / "config.toml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode(encoding))
        return path

    return write


def planned(*words, **options):
    plan = json.loads(millrace("plan", *words, **options).stdout)
    return plan["model"], plan["context"], plan["host"]["budget_bytes"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        ("# mine\r" + CLEAN.replace("\n", "\r"), "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace("\n", "\r\n"), "utf-16"),
        (CLEAN.replace("model-root", "Model_Root").replace("[plan]", "[Plan] # mine").replace("true", "True"), "utf-8"),
        ("# mine\n\n" + CLEAN.replace("33", "33  # it's short").replace(" = ", "=").strip(), "utf-8"),
        ("; a = 'b\n  ; c = [\n" + CLEAN, "utf-8"),
        (" " * 1_000_000 + CLEAN, "utf-8"),
    ],
    ids=["clean", "cr", "crlf", "utf-16", "letter case", "comments", "INI comments", "blanks"],
)
def test_a_file_as_people_save_it(config, text, encoding):
    assert planned("--config", config(text, encoding)) == (str(TINY), 33, 1e9)


def test_where_the_file_is_found(config, tmp_path):
    path = config(CLEAN)
    unset = {"MILLRACE_CONFIG": "", "XDG_CONFIG_HOME": ""}
    for variables in [{"HOME": tmp_path}, {"XDG_CONFIG_HOME": tmp_path / ".config"}, {"MILLRACE_CONFIG": path}]:
        assert planned(env=unset | {name: str(value) for name, value in variables.items()})[1] == 33
    assert "absent" in refusal("plan", "--config", tmp_path / "absent", status=2)


def test_the_command_line_wins_over_a_section_and_that_over_the_top(config):
    path = config("context = 5\n" + CLEAN)
    assert planned("--config", path)[1] == 33
    assert planned("--context=7", f"--config={path}", "--memory", "2GB")[1:] == (7, 2e9)
    assert planned("--config", path, "--machine", "m1-max")[2] == 48 * 2**30
    demo = millrace("run", "--config", path, "--demo", "--chat", "--prompt", "What is the capital of Peru?")
    assert b"Lima" in demo.stdout


def test_values_stay_whole(config, tmp_path):
    (tmp_path / "my model").symlink_to(DEMO)
    text = """[serve]\napi-key = "se#sa me, too"#keep it\nallow-host = [\n  "a.local", # first\n  'b.local',\n]\n"""
    with served("--config", config(text)) as server:
        server.call("/v1/models", status=401, X_Api_Key="se")
        server.call("/v1/models", X_Api_Key="se#sa me, too", Host="b.local")
        server.call("/v1/models", X_Api_Key="se#sa me, too", Host="a.local")
    path = config('model-root = "~/my model"\n')
    assert millrace("tokenize", "--config", path, input=b"a", env={"HOME": str(tmp_path)}).stdout == b"[97]\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("prot = 1", "'prot' is no option of any command"),
        ("[server]\nport = 1", "'server' is no command"),
        ("[plan]\nport = 1", "'port' is no option of plan"),
        ("context = many", "'many' is not a whole number"),
        ("device = cpu, cuda", "has several values"),
        ("context = 1\njson = true\ncontext = 2", "given twice"),
        ("json = true\nsystem", "line 2 has no value"),
        ('system = """\na\n"""', "does not end on line 1"),
        ('system = "C:\\data"', "unknown escape"),
        ("context = 1\u00a0", "line 1 has a no-break space"),
        ("yes = true", "only on the command line"),
    ],
)
def test_a_mistake_names_the_file(config, text, words):
    path = config(text)
    line = refusal("plan", "--config", path, status=2)
    assert words in line and "config.toml" in line
    assert b"--context" in millrace("plan", "--config", path, "--help").stdout


@pytest.mark.parametrize(
    ("written", "meant"), [(r'"a\nb\t\"c\" \\d"', 'a\nb\t"c" \\d'), (r"""'C:\new "x"'""", r'C:\new "x"')]
)
def test_a_text_is_read_as_toml_has_it(config, written, meant):
    ask = ["--chat", "--prompt", "a", "--max-new", 0]
    from_file = run_json(TINY, *ask, "--config", config(f"system = {written}\n"))
    assert from_file["prompt_ids"] == run_json(TINY, *ask, "--system", meant)["prompt_ids"]


def test_shared_settings_give_way_where_they_do_not_belong(config, model, tmp_path):
    text = f'model-root = "{model}"\nsystem = "Hi"\nserver = "127.0.0.1:1"\ndrive = "{tmp_path}=1"\n{RATES}'
    words = ["--config", config(text)]
    millrace("run", *words, "--prompt", "a", "--max-new", 1, "--json")
    assert planned(*words, "--json", "--context", 1, env={"MILLRACE_ROOT": str(DEMO)})[0] == str(DEMO)
    assert planned(*words, "--json", "--context", 1, "--model", "k3")[0] == str(model)
    assert planned(*words, "--json", "--context", 1, "--model", "k3.1-pro")[0] == "the released Kimi K3.1 Pro"
    millrace("place", *words)
    millrace("place", *words, "--restore")
