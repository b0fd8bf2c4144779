import json
import shutil

import pytest

from tests.package.conftest import CHECKOUT
from tests.support.postgres import free_port

PRELUDE = """
import asyncio
from engines import Host
from transcript import Store

async def assemble(location="agent.db", **options):
    async with Store.open(location) as store, Host(store, strict=True, **options) as host:
        await store.commit_turn("chat", [{"role": "user", "content": "Hi"}], advancement_key="k")
        return await host.assemble("chat")
"""
NO_SERVER = f"postgresql://127.0.0.1:{free_port()}/agents"
IN_THE_LIBRARY = {
    "postgres": f"asyncio.run(assemble({NO_SERVER!r}))",
    "encryption": "asyncio.run(Store.open('a.db', encryption_keys=[bytes(32)]).__aenter__())",
    "llm": "asyncio.run(assemble(summariser='openai:any'))",
    "vectors": "asyncio.run(assemble(engine='retrieval', config='embed.toml'))",
    "openai-agents": "import engines.adapters.openai_agents",
    "pydantic-ai": "import engines.adapters.pydantic_ai",
    "langchain": "import engines.adapters.langchain",
    "claude-agent-sdk": "import engines.adapters.claude_agent_sdk",
    "web": "import transcript_admin.web",
    "mcp": "import transcript_admin.mcp",
}
IN_A_COMMAND = {
    "postgres": f"list --db {NO_SERVER}",
    "llm": "worker --once --summary-model openai:any --db agent.db",
    "vectors": "context chat --engine retrieval --config embed.toml --db agent.db",
    "web": "serve --port 0 --db agent.db",
    "mcp": "mcp --db agent.db",
    "secrets": "scan --db agent.db",
}


@pytest.fixture
def python(run, tmp_path):
    (tmp_path / "embed.toml").write_text("plugins.entries.retrieval.config.embed = './model'")
    return lambda code, **options: run("python", "-c", PRELUDE + code, **options)


def test_the_code_that_runs_is_the_installed_one(python, installed):
    assert python("import transcript; print(transcript.__file__)").startswith(str(installed.parent))


def test_it_runs_the_demo_and_an_operator_reads_the_result(run, tmp_path):
    demo, db = shutil.copy(CHECKOUT / "examples/demo.py", tmp_path), "--db=demo.db"

    assert "You first asked about /var/cache." in run("python", demo, "demo.db")
    assert "ERR_4021" in run("transcript", "show", "ops", db)
    assert "Deployed" in run("transcript", "search", "deployed", "--conversation=ops", db)
    assert json.loads(run("transcript", "verify", "--json", db))["problems"] == []


@pytest.mark.parametrize("engine", ["legacy", "lossless", "retrieval"])
def test_each_engine_serves(python, engine):
    assert "'Hi'" in python(f"print(asyncio.run(assemble(engine={engine!r})).messages)")


def test_it_writes_the_openclaw_plugin(run, tmp_path):
    run("transcript", "openclaw", "install", "--output", "plugin", "--db", "agent.db")
    assert {"index.js", "package.json"} < {path.name for path in (tmp_path / "plugin").iterdir()}


@pytest.mark.parametrize("extra", IN_THE_LIBRARY)
def test_the_library_names_a_missing_extra(python, extra):
    assert f".[{extra}]" in python(IN_THE_LIBRARY[extra], fails=True).splitlines()[-1]


@pytest.mark.parametrize("extra", IN_A_COMMAND)
def test_a_command_names_a_missing_extra(run, python, extra):
    python("asyncio.run(assemble())")

    said = run("transcript", *IN_A_COMMAND[extra].split(), fails=True)
    assert f".[{extra}]" in said and "Traceback" not in said
