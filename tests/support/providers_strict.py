"""One strict provider for each family, on one server. The request's model chooses among them."""

from dataclasses import dataclass

from tests.support import providers_claude as claude
from tests.support import providers_gemini as gemini
from tests.support import providers_openai as openai
from tests.support import providers_wire as wire
from tests.support.providers import Provider
from tests.support.providers_base import tokens


@dataclass(frozen=True)
class Family:
    name: str
    dialect: str
    models: tuple
    rules: tuple


CLAUDE = Family("claude", "anthropic", ("claude-opus-5-6", "claude-sonnet-5-6"), claude.RULES)
CHAT = Family("chat", "openai-chat", ("gpt-4o", "gpt-4o-mini"), openai.CHAT)
RESPONSES = Family("responses", "openai-responses", ("gpt-5", "gpt-5-mini"), openai.RESPONSES)
DEEPSEEK = Family("deepseek", "openai-chat", ("deepseek-v4-pro", "deepseek-flash"), openai.DEEPSEEK)
TEMPLATE = Family("template", "openai-chat", ("devstral-small-2", "qwen3.6-27b"), openai.TEMPLATE)
FAMILIES = CLAUDE, CHAT, RESPONSES, DEEPSEEK, TEMPLATE
# Its SDK is in the `hosts` extra, so only tests/hosts asks it.
GEMINI = Family("gemini", "gemini", ("gemini-3-pro", "gemini-2.5-flash"), gemini.RULES)
FAMILY_OF = {model: family for family in (*FAMILIES, GEMINI) for model in family.models}


class StrictProviders(Provider):
    """A refused request has the `rule` that it broke."""

    def __init__(self, *script, limit=None):
        super().__init__(*script, limit=limit, count=tokens)
        self._cache = claude.PromptCache()

    def ask(self, model, *, stream=False, beta=False, **request):
        dialect = FAMILY_OF[model].dialect
        return self.send(dialect, model=model, stream=stream, beta=beta, **request)

    @property
    def refused(self):
        return [request for request in self.requests if request.rule]

    def _rules(self, request):
        return FAMILY_OF[request.body["model"]].rules

    def _count(self, request):
        if request.dialect == "anthropic":
            return sum(tokens(block) for _, block in claude.prompt(request))
        return super()._count(request)

    def _reply(self, say, request, *head):
        family = FAMILY_OF[request.body["model"]]
        if family is DEEPSEEK:
            return wire.chat(say, *head, reasoning=say.thinking or "Simple.")
        if family is not CLAUDE:
            return super()._reply(say, request, *head)
        request.cached, written = self._cache.use(request)
        return wire.anthropic(
            say,
            *head,
            signer=lambda earlier, thinking: claude.signature(request, earlier, thinking),
            resumes=claude.open_searches(request.messages),
            cache=(request.cached, written),
        )
