"""Tool definitions, from any family's shape to another's."""

import re
from typing import Any

from transcript.messages.dialects import Dialect
from transcript.messages.mending import DECLARATIONS, without
from transcript.messages.parts import first, mapping, objects, string
from transcript.models import Json

_SCHEMAS = ("parameters", "input_schema", "parameters_json_schema", "parametersJsonSchema")
_ANTHROPIC_OWN = re.compile(r"\w+_\d{8}|mcp_toolset")
_RESPONSES_OWN = re.compile(
    r"(web|file|tool)_search(_preview)?(_[\d_]{10})?|computer(_use_preview)?|code_interpreter"
    r"|image_generation|(local_)?shell|apply_patch|mcp"
)
_GEMINI_TOOL = re.compile(
    r"function_?declarations|google_?(search(_?retrieval)?|maps)|code_?execution|url_?context"
    r"|computer_?use|retrieval|mcp_?servers|(file|enterprise_?web|parallel_?ai|exa_?ai)_?search",
    re.IGNORECASE,
)
_CAPITALS = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL")


def tool_for(dialect: Dialect, definition: Json) -> Json | None:
    """A definition as this family takes it, or None for a tool that another provider runs."""
    family = _family(definition)
    if family in (None, dialect.name):
        return definition
    if dialect.name == "langchain" and family not in ("pydantic-ai", "gemini"):
        return definition  # its model may be anybody's
    declared = objects(first(definition, *DECLARATIONS))
    tool = declared[0] if declared else mapping(definition.get("function")) or definition
    if definition.get("type", "function") not in ("function", "custom") or "name" not in tool:
        # Chat servers of many makes run tools of their own, under names like OpenAI's.
        return definition if (family, dialect.name) == ("openai-responses", "openai-chat") else None
    schema = _json_schema(mapping(first(tool, *_SCHEMAS))) or {"type": "object", "properties": {}}
    return dialect.tool(string(tool["name"]), string(tool.get("description")), schema)


def each_tool(definition: Json) -> list[Json]:
    """One of Gemini's definitions may hold many tools. Any other is one."""
    if _family(definition) != "gemini":
        return [definition]
    own = [{k: v} for k, v in without(definition, *DECLARATIONS).items() if v is not None]
    return [{DECLARATIONS[0]: [each]} for each in objects(first(definition, *DECLARATIONS))] + own


def _json_schema(schema: Any) -> Any:
    """Gemini's own kind of schema names its types in capitals."""
    if isinstance(schema, list):
        return list(map(_json_schema, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and value in _CAPITALS else _json_schema(value)
        for key, value in schema.items()
    }


def _family(definition: Json) -> str | None:
    kind = string(definition.get("type"))
    if "input_schema" in definition or _ANTHROPIC_OWN.fullmatch(kind):
        return "anthropic"
    if kind in ("function", "custom"):
        return "openai-chat" if kind in definition else "openai-responses"
    if _RESPONSES_OWN.fullmatch(kind):
        return "openai-responses"
    if "parameters_json_schema" in definition or "parametersJsonSchema" in definition:
        return "pydantic-ai"  # or a bare declaration of Gemini's, which needs as much translation
    if not kind and "name" not in definition and any(map(_GEMINI_TOOL.fullmatch, definition)):
        return "gemini"
    return "openclaw" if not kind and "parameters" in definition else None
