"""Tool definitions, from any family's shape to another's."""

import re

from transcript.messages.dialects import Dialect
from transcript.messages.parts import first, mapping, string
from transcript.models import Json

_SCHEMAS = ("parameters", "input_schema", "parameters_json_schema")
_ANTHROPIC_OWN = re.compile(r"\w+_\d{8}|mcp_toolset")
_RESPONSES_OWN = re.compile(
    r"(web|file|tool)_search(_preview)?(_[\d_]{10})?|computer(_use_preview)?|code_interpreter"
    r"|image_generation|(local_)?shell|apply_patch|mcp"
)


def tool_for(dialect: Dialect, definition: Json) -> Json | None:
    """A definition as this family takes it, or None for a tool that another provider runs."""
    family = _family(definition)
    if family in (None, dialect.name):
        return definition
    if dialect.name == "langchain" and family != "pydantic-ai":  # its model may be anybody's
        return definition
    tool = mapping(definition.get("function")) or definition
    if definition.get("type", "function") not in ("function", "custom") or "name" not in tool:
        # Chat servers of many makes run tools of their own, under names like OpenAI's.
        return definition if (family, dialect.name) == ("openai-responses", "openai-chat") else None
    schema = mapping(first(tool, *_SCHEMAS)) or {"type": "object", "properties": {}}
    return dialect.tool(string(tool["name"]), string(tool.get("description")), schema)


def _family(definition: Json) -> str | None:
    kind = string(definition.get("type"))
    if "input_schema" in definition or _ANTHROPIC_OWN.fullmatch(kind):
        return "anthropic"
    if kind in ("function", "custom"):
        return "openai-chat" if kind in definition else "openai-responses"
    if _RESPONSES_OWN.fullmatch(kind):
        return "openai-responses"
    if "parameters_json_schema" in definition:
        return "pydantic-ai"
    return "openclaw" if not kind and "parameters" in definition else None
