import subprocess
import sys

WORK = """
import asyncio, sys
from transcript import Store

async def main():
    async with Store.open(sys.argv[1]) as store:
        await store.commit_turn("chat", [{"role": "user", "content": "hi"}], advancement_key="k")
        await store.read("chat")
        window = await store.window("chat", last=10)
        print(*{"alembic", "pydantic", "tiktoken"} & set(sys.modules))
        await window.count()
        print(*{"alembic", "pydantic", "tiktoken"} & set(sys.modules))

asyncio.run(main())
"""


async def test_a_current_store_loads_no_migrations_and_no_tokenizer_until_a_count(store, location):
    done = subprocess.run([sys.executable, "-c", WORK, location], capture_output=True, text=True)
    assert done.stdout.split("\n") == ["", "tiktoken", ""], done.stderr
