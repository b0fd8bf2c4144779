"""A DBOS workflow whose turn is stored once, wherever its process dies.

DBOS runs a step at least once. The model's step is not repeated once it has been recorded, and the
commit's step repeats with the same key. Run it again after a crash, and it recovers.
"""

import sys

from dbos import DBOS, SetWorkflowID

from engines.adapters.blocking import Blocking
from transcript import Message

transcripts = Blocking(sys.argv[1] if len(sys.argv) > 1 else "transcripts.db")


@DBOS.step()
def call_model(chat: str, question: str) -> Message:
    context = transcripts.run(lambda host: host.assemble(chat, prompt=question))
    print("Calling the model.", flush=True)
    return {"role": "assistant", "content": f"Messages that I see: {len(context.messages)}."}


@DBOS.step()
def commit(chat: str, messages: list[Message]) -> Message:
    key = f"{DBOS.workflow_id}/{DBOS.step_id}"
    result = transcripts.run(
        lambda host: host.store.commit_turn(chat, messages, advancement_key=key)
    )
    print(f"The commit is {result.status}.", flush=True)
    return result.messages[-1]  # a rewound workflow asks the model again; the stored reply counts


@DBOS.workflow()
def answer(chat: str, question: str) -> Message:
    reply = call_model(chat, question)
    return commit(chat, [{"role": "user", "content": question}, reply])


def main() -> None:
    DBOS(config={"name": "chat", "system_database_url": "sqlite:///dbos.db", "log_level": "ERROR"})
    DBOS.launch()
    with transcripts, SetWorkflowID("request-1"):
        print(answer("chat", "Hello")["content"])
    DBOS.destroy()


if __name__ == "__main__":
    main()
