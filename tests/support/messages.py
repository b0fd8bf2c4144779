"""Short ways to write messages in the chat dialect."""


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


def calls(*ids, name="read", arguments="{}"):
    function = {"name": name, "arguments": arguments}
    made = [{"id": each, "type": "function", "function": dict(function)} for each in ids]
    return {"role": "assistant", "content": None, "tool_calls": made}


def result(call_id, text="done"):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def exchange(n):
    return [user(f"question {n}"), reply(f"answer {n}")]


def tool_turn(n, output="contents"):
    return [user(f"question {n}"), calls("call_0"), result("call_0", output), reply(f"answer {n}")]
